#include "plan/planner.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <utility>

#include "plan/approximate_model.h"
#include "plan/search.h"
#include "plan/simulator.h"
#include "plan/variants.h"

namespace slimgrad::detail::plan {
namespace {

// How finely budgets are searched, as a share of the budget.
constexpr double kBudgetPrecisionShare = 1.0 / 256;
constexpr double kLongestStrideShare = 1.0 / 64;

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

/// ApproximateModel knows only replays. So an operator whose outputs are faster to offload than to recompute is shown
/// to it as one that has no inputs and takes as long as the transfers.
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

/// Plans evictions, without variants: a search on the ApproximateModel proposes them, and the simulator checks them.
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
    // Greedy choices can fail at one budget and succeed at a smaller one. So the answer is the start of a run of
    // budgets that all fit.
    constexpr int kRun = 4;
    const Plan least = least_plan();
    const int64_t plain_bytes = peak_without_evictions(*trace_);
    const auto fits = [&](int64_t bytes) {
      if (bytes >= plain_bytes || try_greedy(bytes)) return true;
      return !trace_->has_sharded_sources &&
             simulator_.attempt_catching_up(with_budget(goal_, bytes), least).fits(bytes);
    };
    int64_t first = std::min(least.peak_bytes, plain_bytes);
    int64_t stride = share_of(first, kBudgetPrecisionShare) + 1;
    for (int64_t next = first, run = 0; run < kRun; next += stride) {
      if (fits(next)) {
        if (run++ == 0) first = next;
      } else {
        run = 0;
        stride = std::min(2 * stride, share_of(next, kLongestStrideShare) + 1);
      }
    }
    return std::min(first, plain_bytes);
  }

 private:
  Plan choose() {
    if (goal_.evict_everything || trace_->ops.empty()) return greedy_plan(goal_);
    if (goal_.kind == Goal::Kind::kFree) return no_budget_plan();
    if (goal_.kind == Goal::Kind::kLeast) return least_plan();
    if (goal_.evicts_cheap_values) {  // The search would hold them, since that is faster.
      Plan roomy = greedy_plan(with_budget(goal_, kUnlimited));
      if (roomy.peak_bytes <= goal_.budget_bytes) return greedy_plan(goal_);
    }
    std::optional<Plan> best = try_greedy(goal_.budget_bytes);
    // Where plain PyTorch fits, checkpoints would only raise the peak above its own.
    if (peak_without_evictions(*trace_) <= goal_.budget_bytes) {
      std::vector<Treatment> as_plain(trace_->values.size(), Treatment::kHold);
      for (size_t id = 0; id < as_plain.size(); ++id) {
        const Value& value = trace_->values[id];
        if (value.saved_by.empty() && value.bytes > 0) as_plain[id] = Treatment::kEvict;
      }
      if (consider(best, std::move(as_plain), goal_.budget_bytes)) return std::move(*best);
    }
    refine(best, goal_.budget_bytes);
    if (best) return std::move(*best);

    // No plan was found for this budget. The one with the least memory needs a new forecast, since a real step still
    // evicts for its budget.
    Plan least = least_plan();
    least.greedy = false;  // its evictions were greedy at another level
    Plan followed = with_forecast(least, simulator_.run(goal_, std::make_shared<Plan>(least)));
    Plan greedy = greedy_plan(goal_);
    const auto rank = [](const Plan& plan) { return std::pair(plan.peak_bytes, plan.replay_seconds); };
    return std::move(rank(followed) <= rank(greedy) ? followed : greedy);
  }

  Plan with_forecast(Plan plan, Forecast forecast) {
    work_ += forecast.work;
    plan.peak_bytes = forecast.peak_bytes;
    plan.replay_seconds = forecast.replay_seconds;
    if (plan.greedy) {
      plan.treatments = std::move(forecast.treatments);
      return plan;
    }
    // The search leaves open how a value is evicted. The plan states the way that the simulated step took.
    for (size_t value = 0; value < plan.treatments.size(); ++value) {
      if (plan.treatments[value] == Treatment::kEvict) plan.treatments[value] = forecast.treatments[value];
    }
    return plan;
  }

  Plan greedy_plan(const Goal& goal) {
    return with_forecast({.target_bytes = kUnlimited, .greedy = true}, simulator_.run(goal));
  }

  std::optional<Plan> try_greedy(int64_t bytes) {
    Forecast forecast = simulator_.attempt(with_budget(goal_, bytes));
    const bool fits = forecast.fits(bytes);
    Plan plan = with_forecast({.target_bytes = bytes, .greedy = true}, std::move(forecast));
    return fits ? std::optional(std::move(plan)) : std::nullopt;
  }

  /// Replaces `best` if these treatments fit in `bytes` and take less time, and returns whether they did.
  bool consider(std::optional<Plan>& best, std::vector<Treatment> treatments, int64_t bytes) {
    const auto plan = std::make_shared<Plan>(Plan{.treatments = std::move(treatments), .target_bytes = bytes});
    Forecast forecast = simulator_.attempt(with_budget(goal_, bytes), plan);
    // At equal times, evictions made at once are better than those left for an allocation to ask for.
    constexpr double kRounding = 1e-9;
    const bool is_faster =
        !best || forecast.replay_seconds < best->replay_seconds + (best->greedy ? 1 : -1) * kRounding;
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
      ApproximateModel model(with_transfers ? *with_transfers : *trace_, with_budget(goal_, bytes));
      Search search(model, model.work() + work_left() / (from_best ? 2 : 3));
      if (from_best) search.adopt(best->treatments);
      search.fit();
      search.prune();
      consider(best, model.treatments(), bytes);
      // A model that is still over budget needs some values recomputed twice, which it can't price.
      if (model.over_budget().area() == 0 && search.improve()) consider(best, model.treatments(), bytes);
      work_ += search.work();
      choices.assign(model.choices().begin(), model.choices().end());
    }
    local_search(best, choices, bytes);
  }

  /// Flips one value between held and evicted or, once that no longer helps, two nearby values, and simulates each try.
  /// Where a try holds too much, the evictor makes up for it with greedy evictions.
  void local_search(std::optional<Plan>& best, const std::vector<ValueId>& choices, int64_t bytes) {
    const auto try_flipping = [&](ValueId first, ValueId second) {
      std::vector<Treatment> treatments(best->treatments.size());
      for (ValueId value = 0; value < std::ssize(treatments); ++value) {
        const bool holds = (best->treatments[value] == Treatment::kHold) != (value == first || value == second);
        treatments[value] = holds ? Treatment::kHold : Treatment::kEvict;
      }
      return consider(best, std::move(treatments), bytes);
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

  /// Finds the least budget that greedy evictions meet, by bisection between the highest baseline and the peak of
  /// `best`.
  Plan least_greedy_plan(Plan best) {
    int64_t too_few_bytes = std::max<int64_t>(trace_->optimizer_bytes - 1, 0);
    for (const Op& op : trace_->ops) {
      too_few_bytes = std::max({too_few_bytes, op.baseline.forward_bytes - 1, op.baseline.backward_bytes - 1});
    }
    while (best.peak_bytes - too_few_bytes > share_of(best.peak_bytes, kBudgetPrecisionShare) + 1) {
      const double middle = std::sqrt(static_cast<double>(too_few_bytes) * static_cast<double>(best.peak_bytes));
      const int64_t bytes = std::max(static_cast<int64_t>(middle), too_few_bytes + 1);
      if (auto plan = try_greedy(bytes)) {
        best = std::move(*plan);
      } else {
        too_few_bytes = bytes;
      }
    }
    return best;
  }

  Plan least_plan() {
    Goal least = goal_;
    least.kind = Goal::Kind::kLeast;
    std::optional<Plan> best = least_greedy_plan(greedy_plan(least));
    refine(best, best->peak_bytes);
    return std::move(*best);
  }

  /// The greedy evictions, less those that don't lower the peak.
  Plan no_budget_plan() {
    Plan greedy = greedy_plan(goal_);
    ApproximateModel model(*trace_, goal_);
    Search search(model, most_work_);
    search.adopt(greedy.treatments);
    model.raise_budget(std::max(model.over_budget().highest(), greedy.peak_bytes - goal_.budget_bytes));
    search.prune();
    work_ += search.work();
    const auto pruned = std::make_shared<Plan>(Plan{.treatments = model.treatments()});
    Plan plan = with_forecast(*pruned, simulator_.run(goal_, pruned));
    const bool wins = plan.peak_bytes <= greedy.peak_bytes && plan.replay_seconds <= greedy.replay_seconds;
    return std::move(wins ? plan : greedy);
  }

  const Trace* trace_;
  Goal goal_;
  Simulator simulator_;
  int64_t most_work_;
  int64_t work_ = 0;
};

}  // namespace

Plan make_plan(const Trace& trace, const Goal& goal) {
  Plan best = Planner(trace, goal).plan();
  if (trace.variants.empty() || goal.kind == Goal::Kind::kFree) return best;

  // A variant may round differently from its operator, so variants come last, and for the largest operators first.
  // An operator that fits the budget by itself can still leave too little for checkpoints, hence the lower bounds.
  constexpr int kMostRounds = 6;
  const int64_t enough_bytes = goal.kind == Goal::Kind::kBudget ? goal.budget_bytes : 0;
  int64_t op_bytes = goal.kind == Goal::Kind::kBudget ? goal.budget_bytes : best.peak_bytes / 2;
  int64_t work = best.work;
  std::vector<size_t> tried;
  for (int round = 0; round < kMostRounds && best.peak_bytes > enough_bytes; ++round, op_bytes /= 2) {
    const std::vector<size_t> chosen = choose_variants(trace, op_bytes);
    if (chosen == std::exchange(tried, chosen)) continue;
    const Trace varied = with_variants(trace, chosen);
    Plan plan = Planner(varied, goal).plan();
    work += plan.work;
    if (plan.peak_bytes >= best.peak_bytes) continue;
    best = std::move(plan);
    best.variants = chosen;
    best.replay_seconds += extra_seconds(trace, chosen);
  }
  best.work = work;
  return best;
}

int64_t peak_without_evictions(const Trace& trace) {
  // What joins the held bytes at each operator: in forward once it is released, and in backward from its first saver
  // on.
  std::vector<int64_t> forward_bytes(trace.ops.size() + 1);
  std::vector<int64_t> backward_bytes(trace.ops.size());
  int64_t saved_bytes = 0;
  for (const Value& value : trace.values) {
    if (value.saved_by.empty() || value.released == kNever) continue;
    forward_bytes[value.released] += value.bytes;
    backward_bytes[std::ranges::min(value.saved_by)] += value.bytes;
    saved_bytes += value.bytes;
  }
  const Backwards& backwards = trace.backwards;
  int64_t peak_bytes = 0;
  int64_t held_in_forward = 0;
  int64_t held_in_backward = 0;
  for (OpId op = 0; op < std::ssize(trace.ops); ++op) {
    const Baseline& baseline = trace.ops[op].baseline;
    held_in_forward += forward_bytes[op];
    held_in_backward += backward_bytes[op];
    const int64_t in_last_backward =
        backwards.later_bytes_at(op) + (backwards.last_retains_graph ? saved_bytes : held_in_backward);
    peak_bytes = std::max({peak_bytes, baseline.forward_bytes + held_in_forward,
                           std::max(baseline.waiting_bytes, baseline.backward_bytes) +
                               std::max(in_last_backward, backwards.repeat ? saved_bytes : 0)});
  }
  return peak_bytes;
}

int64_t least_first_budget(const Trace& trace, const Goal& goal) {
  return Planner(trace, goal).least_first_budget();
}

}  // namespace slimgrad::detail::plan
