#include "plan/planner.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <utility>

#include "plan/approximate_model.h"
#include "plan/search.h"
#include "plan/simulator.h"

namespace slimgrad::detail::plan {
namespace {

Goal with_budget(Goal goal, int64_t bytes) {
  goal.kind = Goal::Kind::kBudget;
  goal.budget_bytes = bytes;
  return goal;
}

/// Planning may take about a tenth of a forward, within bounds. It counts work, not time, to be deterministic.
int64_t work_allowed_for(const Trace& trace) {
  constexpr double kWorkPerSecond = 1e6;
  double seconds = 0;
  for (const Op& op : trace.ops) seconds += op.seconds;
  return static_cast<int64_t>(std::clamp(seconds * kWorkPerSecond, 30e3, 600e3));
}

/// A sketch knows only replays. To it, an operator whose outputs are better offloaded is one that reads nothing and
/// takes as long as their transfers.
Trace with_transfers_as_replays(Trace trace, const Offload& offload) {
  for (Op& op : trace.ops) {
    int64_t bytes = 0;
    for (const ValueId output : op.outputs) bytes += trace.values[output].bytes;
    const double seconds = 2 * offload.one_way_seconds(bytes);
    if (bytes > offload.capacity_bytes || (op.replayable && op.seconds <= seconds)) continue;
    op.inputs.clear();
    op.replayable = true;
    op.seconds = seconds;
  }
  return trace;
}

/// Sketches propose evictions, and the simulator judges them.
class Planner {
 public:
  Planner(const Trace& trace, const Goal& goal)
      : trace_(&trace), goal_(goal), simulator_(trace), most_work_(work_allowed_for(trace)) {}

  Plan plan() {
    Plan plan = choose();
    plan.work = work_;
    return plan;
  }

  int64_t least_first_budget() {
    // Greedy choices can fail at one budget and succeed at a smaller one, and no real step matches its forecast to the
    // byte. So the answer is the middle of a run of budgets that all fit.
    constexpr int kRun = 5;
    const Plan ample = unaided_plan(with_budget(goal_, kUnlimited));
    int64_t last = std::min(least_unaided_plan(0, ample).aim_bytes, ample.peak_bytes);
    const int64_t stride = last / 64 + 1;
    for (int run = 1; run < kRun;) {
      last += stride;
      run = last >= ample.peak_bytes || try_unaided(last) ? run + 1 : 0;
    }
    return last - kRun / 2 * stride;
  }

 private:
  Plan choose() {
    if (goal_.evict_everything || trace_->ops.empty()) return unaided_plan(goal_);
    if (goal_.kind == Goal::Kind::kFree) return free_plan();
    if (goal_.kind == Goal::Kind::kLeast) return least_plan(0);
    std::optional<Plan> best = try_unaided(goal_.budget_bytes);
    refine(best, goal_.budget_bytes);
    if (best) return std::move(*best);

    // The forecast is redone because a step makes room for its budget, however little that helps.
    const Plan least = least_plan(goal_.budget_bytes);
    Plan followed = with_forecast(least, simulator_.run(goal_, std::make_shared<Plan>(least)));
    Plan unaided = unaided_plan(goal_);
    const auto rank = [](const Plan& plan) { return std::pair(plan.peak_bytes, plan.replay_seconds); };
    return std::move(rank(followed) <= rank(unaided) ? followed : unaided);
  }

  Plan with_forecast(Plan plan, Forecast forecast) {
    work_ += forecast.work;
    plan.peak_bytes = forecast.peak_bytes;
    plan.replay_seconds = forecast.replay_seconds;
    if (plan.unaided) plan.evict = std::move(forecast.evicted);
    return plan;
  }

  Plan unaided_plan(const Goal& goal) {
    return with_forecast({.aim_bytes = kUnlimited, .unaided = true}, simulator_.run(goal));
  }

  std::optional<Plan> try_unaided(int64_t bytes) {
    Forecast forecast = simulator_.attempt(with_budget(goal_, bytes));
    const bool fits = forecast.fits(bytes);
    Plan plan = with_forecast({.aim_bytes = bytes, .unaided = true}, std::move(forecast));
    return fits ? std::optional(std::move(plan)) : std::nullopt;
  }

  /// Replaces `best` if these evictions fit in `bytes` and take less time, and returns whether they did.
  bool consider(std::optional<Plan>& best, std::vector<bool> evict, int64_t bytes) {
    const auto plan = std::make_shared<Plan>(Plan{.evict = std::move(evict), .aim_bytes = bytes});
    Forecast forecast = simulator_.attempt(with_budget(goal_, bytes), plan);
    // At equal times, evictions made at once are better than those left for an allocation to ask for.
    constexpr double kRounding = 1e-9;
    const bool is_faster =
        !best || forecast.replay_seconds < best->replay_seconds + (best->unaided ? 1 : -1) * kRounding;
    if (!forecast.fits(bytes) || !is_faster) {
      work_ += forecast.work;
      return false;
    }
    best = with_forecast(*plan, std::move(forecast));
    return true;
  }

  [[nodiscard]] int64_t work_left() const { return std::max<int64_t>(most_work_ - work_, 0); }

  /// Looks for a better plan within `bytes`, first from nothing and then from the best so far.
  void refine(std::optional<Plan>& best, int64_t bytes) {
    std::vector<ValueId> choices;
    std::optional<Trace> with_transfers;
    if (goal_.offload.capacity_bytes > 0) with_transfers = with_transfers_as_replays(*trace_, goal_.offload);
    for (const bool from_best : {false, true}) {
      if (from_best && (!best || best->replay_seconds == 0)) return;
      ApproximateModel sketch(with_transfers ? *with_transfers : *trace_, with_budget(goal_, bytes));
      Search search(sketch, sketch.work() + work_left() / (from_best ? 2 : 3));
      if (from_best) search.adopt(best->evict);
      search.fit();
      search.prune();
      consider(best, sketch.evictions(), bytes);
      // With excess left, values must be recomputed twice, and the sketch's prices say little.
      if (sketch.excess().area() == 0 && search.improve()) consider(best, sketch.evictions(), bytes);
      work_ += search.work();
      choices.assign(sketch.choices().begin(), sketch.choices().end());
    }
    polish(best, choices, bytes);
  }

  /// Changes one choice or, once that no longer helps, two nearby. Where a change leaves too much, the scheduler evicts
  /// more.
  void polish(std::optional<Plan>& best, const std::vector<ValueId>& choices, int64_t bytes) {
    const auto try_flipping = [&](ValueId first, ValueId second) {
      std::vector<bool> evict = best->evict;
      evict[first] = !evict[first];
      if (second != first) evict[second] = !evict[second];
      return consider(best, std::move(evict), bytes);
    };
    constexpr size_t kWidestGap = 12;
    for (size_t gap = 0; gap <= kWidestGap && work_left() > 0;) {
      bool helped = false;
      for (size_t i = choices.size(); i-- > gap && work_left() > 0;) {
        if (try_flipping(choices[i], choices[i - gap])) helped = true;
      }
      gap = helped ? 0 : gap + 1;
    }
  }

  /// By bisection between `too_few_bytes` and the peak of `best`.
  Plan least_unaided_plan(int64_t too_few_bytes, Plan best) {
    for (const Op& op : trace_->ops) {
      too_few_bytes = std::max({too_few_bytes, op.baseline.forward_bytes - 1, op.baseline.backward_bytes - 1});
    }
    while (best.peak_bytes - too_few_bytes > best.peak_bytes / 64 + 1) {
      const double middle = std::sqrt(static_cast<double>(too_few_bytes) * static_cast<double>(best.peak_bytes));
      const int64_t bytes = std::max(static_cast<int64_t>(middle), too_few_bytes + 1);
      if (auto plan = try_unaided(bytes)) {
        best = std::move(*plan);
      } else {
        too_few_bytes = bytes;
      }
    }
    return best;
  }

  Plan least_plan(int64_t too_few_bytes) {
    Goal least = goal_;
    least.kind = Goal::Kind::kLeast;
    std::optional<Plan> best = least_unaided_plan(too_few_bytes, unaided_plan(least));
    refine(best, best->peak_bytes);
    return std::move(*best);
  }

  /// What the scheduler does unaided, less the evictions that don't lower the peak.
  Plan free_plan() {
    Plan unaided = unaided_plan(goal_);
    ApproximateModel sketch(*trace_, goal_);
    Search search(sketch, most_work_);
    search.adopt(unaided.evict);
    sketch.raise_budget(std::max(sketch.excess().highest(), unaided.peak_bytes - goal_.budget_bytes));
    search.prune();
    work_ += search.work();
    const auto pruned = std::make_shared<Plan>(Plan{.evict = sketch.evictions()});
    Plan plan = with_forecast(*pruned, simulator_.run(goal_, pruned));
    const bool wins = plan.peak_bytes <= unaided.peak_bytes && plan.replay_seconds <= unaided.replay_seconds;
    return std::move(wins ? plan : unaided);
  }

  const Trace* trace_;
  Goal goal_;
  Simulator simulator_;
  int64_t most_work_;
  int64_t work_ = 0;
};

}  // namespace

Plan make_plan(const Trace& trace, const Goal& goal) {
  return Planner(trace, goal).plan();
}

int64_t least_first_budget(const Trace& trace, const Goal& goal) {
  return Planner(trace, goal).least_first_budget();
}

}  // namespace slimgrad::detail::plan
