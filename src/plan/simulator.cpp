#include "plan/simulator.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

namespace slimgrad::detail::plan {
namespace {

/// A keeper, and an executor for it whose memory is a baseline plus what the keeper holds.
class DryRun final : public Executor {
 public:
  DryRun(const Trace& trace, const Goal& goal) : keeper(trace, *this, goal), touched_(trace.values.size()) {
    forecast.evicted.resize(trace.values.size());
  }
  explicit DryRun(Keeper start) : keeper(std::move(start)) { keeper.set_executor(*this); }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;

  [[nodiscard]] int64_t live_bytes() const override { return baseline_bytes_ + keeper.ledger().held_bytes(); }

  void replay(OpId op, bool in_place) override {
    const Trace& trace = keeper.ledger().trace();
    forecast.peak_bytes = std::max(forecast.peak_bytes, live_bytes() + replay_bytes(trace, op, in_place));
    forecast.replay_seconds += trace.ops[op].seconds;
    forecast.work += 2;
    for (const ValueId input : trace.ops[op].inputs) touch(input);
  }

  void free(ValueId value) override {
    if (!touched_.empty() && !touched_[value]) forecast.evicted[value] = true;
  }

  bool store(ValueId value) override {
    forecast.replay_seconds += keeper.goal().offload.one_way_seconds(keeper.ledger()[value].bytes);
    return true;
  }

  void load(ValueId value, int64_t /*level_bytes*/) override {
    const int64_t bytes = keeper.ledger()[value].bytes;
    forecast.peak_bytes = std::max(forecast.peak_bytes, live_bytes() + bytes);
    forecast.replay_seconds += keeper.goal().offload.one_way_seconds(bytes);
  }

  void move_to(int64_t baseline_bytes) {
    baseline_bytes_ = baseline_bytes;
    keeper.make_room(0);
    forecast.peak_bytes = std::max(forecast.peak_bytes, live_bytes());
  }

  /// Stops early once it is over `limit_bytes`, or thrashes while there is a limit.
  void run_backward(Aim aim, int64_t limit_bytes) {
    const Ledger& ledger = keeper.ledger();
    keeper.begin_backward(aim);
    std::vector<ValueId> saved;
    for (OpId op = ledger.op_count() - 1; op >= 0; --op) {
      saved.clear();
      ledger.for_each_saved(op, [&](ValueId value) { saved.push_back(value); });
      std::ranges::reverse(saved);
      const Baseline& baseline = ledger.trace().ops[op].baseline;
      move_to(baseline.waiting_bytes);
      for (const ValueId value : saved) {
        touch(value);
        keeper.fetch(value, op);
      }
      move_to(baseline.backward_bytes);
      for (const ValueId value : saved) keeper.unsave(value, op);
      forecast.thrashes = forecast.thrashes || keeper.is_thrashing();
      if (limit_bytes != kUnlimited && !forecast.fits(limit_bytes)) break;
    }
  }

  Keeper keeper;
  Forecast forecast;

 private:
  void touch(ValueId value) {
    if (!touched_.empty()) touched_[value] = true;
  }

  int64_t baseline_bytes_ = 0;
  std::vector<bool> touched_;
};

Forecast forecast_backward(const Keeper& keeper, Aim aim) {
  DryRun run(keeper);
  run.run_backward(aim, aim.bytes);
  return std::move(run.forecast);
}

/// What no choice can get under: an operator's backward with all that it reads.
int64_t backward_floor_bytes(const Ledger& ledger) {
  int64_t floor_bytes = 0;
  std::vector<OpId> counted_for(ledger.value_count(), kNone);
  for (OpId op = 0; op < ledger.op_count(); ++op) {
    int64_t bytes = ledger.trace().ops[op].baseline.backward_bytes;
    ledger.for_each_saved(op, [&](ValueId value) {
      if (!ledger[value].in_program && std::exchange(counted_for[value], op) != op) bytes += ledger[value].bytes;
    });
    floor_bytes = std::max(floor_bytes, bytes);
  }
  return floor_bytes;
}

}  // namespace

Simulator::Simulator(const Trace& trace) : trace_(&trace) {
  std::vector<bool> overwritten(trace.values.size());
  for (OpId op = 0; op < std::ssize(trace.ops); ++op) {
    // One that outlives the write is a copy that autograd made.
    const ValueId target = trace.ops[op].overwrites;
    if (target != kNone && trace.values[target].released <= op) overwritten[target] = true;
  }
  for (ValueId id = 0; id < static_cast<ValueId>(trace.values.size()); ++id) {
    const Value& value = trace.values[id];
    if (value.released != kNever) {
      const bool lost = overwritten[id] || value.discarded;
      events_.push_back({value.released, lost ? Event::Kind::kOverwrite : Event::Kind::kRelease, id});
    }
    for (const OpId by : value.saved_by) events_.push_back({std::max(by, value.producer), Event::Kind::kSave, id, by});
  }
  std::ranges::stable_sort(events_, {}, [](const Event& event) { return std::tuple(event.op, event.kind); });
}

Forecast Simulator::run(const Goal& goal, std::shared_ptr<const Plan> plan) const {
  return run_step(goal, std::move(plan), /*stop_early=*/false);
}

Forecast Simulator::attempt(const Goal& goal, std::shared_ptr<const Plan> plan) const {
  return run_step(goal, std::move(plan), /*stop_early=*/true);
}

Forecast Simulator::run_step(const Goal& goal, std::shared_ptr<const Plan> plan, bool stop_early) const {
  DryRun run(*trace_, goal);
  Keeper& keeper = run.keeper;
  const Ledger& ledger = keeper.ledger();
  keeper.follow(std::move(plan), /*exact=*/true);
  const int64_t limit_bytes = stop_early ? keeper.asked_bytes() : kUnlimited;

  const auto add_sources = [&] {
    const auto values = static_cast<ValueId>(trace_->values.size());
    while (ledger.value_count() < values && trace_->values[ledger.value_count()].producer == kNone) keeper.add_source();
  };
  const auto add_ops_before = [&](OpId end) {
    while (ledger.op_count() < end) {
      run.move_to(trace_->ops[ledger.op_count()].baseline.forward_bytes);
      keeper.add_op();
      add_sources();
    }
  };
  add_sources();
  for (const Event& event : events_) {
    add_ops_before(event.kind == Event::Kind::kSave ? event.op + 1 : event.op);
    if (run.forecast.peak_bytes > limit_bytes) break;
    if (event.kind == Event::Kind::kSave) {
      keeper.save(event.value, event.by);
    } else if (event.kind == Event::Kind::kOverwrite && !keeper.is_relied_on(event.value)) {
      keeper.discard(event.value);
    } else {
      keeper.release(event.value);
    }
  }
  if (run.forecast.peak_bytes <= limit_bytes) {
    add_ops_before(static_cast<OpId>(trace_->ops.size()));
    run.run_backward(stop_early ? Aim{limit_bytes} : choose_aim(keeper), limit_bytes);
  }
  constexpr int64_t kSetUpWork = 50;
  run.forecast.work += kSetUpWork + 4 * int64_t{ledger.op_count()} + ledger.walked_ops() / 2;
  return std::move(run.forecast);
}

bool backward_stays_within(const Keeper& keeper, int64_t bytes) {
  const Ledger& ledger = keeper.ledger();
  // The usual case of a generous budget needs no forecast.
  if (ledger.owed_ops() == 0 && ledger.stored_bytes() == 0) {
    const auto has_room = [&](const Op& op) {
      return std::max(op.baseline.waiting_bytes, op.baseline.backward_bytes) + ledger.held_bytes() <= bytes;
    };
    if (std::all_of(ledger.trace().ops.begin(), ledger.trace().ops.begin() + ledger.op_count(), has_room)) return true;
  }
  return forecast_backward(keeper, {bytes}).fits(bytes);
}

Aim choose_aim(const Keeper& keeper) {
  const Goal& goal = keeper.goal();
  if (goal.kind == Goal::Kind::kFree || keeper.ledger().op_count() == 0) return {};
  const int64_t asked_bytes = keeper.asked_bytes();
  if (asked_bytes != kUnlimited && backward_stays_within(keeper, asked_bytes)) return {asked_bytes};

  const bool by_baselines = goal.kind == Goal::Kind::kLeast;
  const auto fits = [&](int64_t bytes) { return forecast_backward(keeper, {bytes, by_baselines}).fits(bytes); };
  // There is no point in getting under what forward has reached.
  int64_t low = std::max({keeper.forward_peak_bytes(), backward_floor_bytes(keeper.ledger()), int64_t{1}});
  if (goal.kind == Goal::Kind::kBudget) low = std::max(low, asked_bytes);
  if (low != asked_bytes && fits(low)) return {low, by_baselines};
  int64_t high = std::max(low, forecast_backward(keeper, {}).peak_bytes);
  constexpr int64_t kPrecision = 32;
  while (high - low > high / kPrecision + 1) {
    const auto middle =
        std::max(low + 1, static_cast<int64_t>(std::sqrt(static_cast<double>(low) * static_cast<double>(high))));
    (fits(middle) ? high : low) = middle;
  }
  return {high, by_baselines};
}

}  // namespace slimgrad::detail::plan
