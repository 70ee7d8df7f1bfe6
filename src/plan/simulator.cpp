#include "plan/simulator.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "plan/variants.h"

namespace slimgrad::detail::plan {
namespace {

/// An evictor, and an executor for it whose memory is a baseline plus what the evictor holds.
class DryRun final : public Executor {
 public:
  DryRun(const Trace& trace, const Goal& goal) : evictor(trace, *this, goal), touched_(trace.values.size()) {
    forecast.treatments.resize(trace.values.size(), Treatment::kHold);
  }
  explicit DryRun(Evictor start) : evictor(std::move(start)) { evictor.set_executor(*this); }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;

  [[nodiscard]] int64_t live_bytes() const override { return baseline_bytes_ + evictor.liveness().held_bytes(); }

  void replay(OpId op, bool in_place) override {
    const Trace& trace = evictor.liveness().trace();
    forecast.peak_bytes = std::max(forecast.peak_bytes, live_bytes() + replay_bytes(trace, op, in_place));
    forecast.replay_seconds += trace.ops[op].seconds;
    forecast.work += 2;
    for (const ValueId input : trace.ops[op].inputs) touch(input);
  }

  void free(ValueId value) override {
    if (touched_.empty() || touched_[value] || forecast.treatments[value] != Treatment::kHold) return;
    forecast.treatments[value] = evictor.liveness()[value].stored ? Treatment::kOffload : Treatment::kRecompute;
  }

  bool store(ValueId value) override {
    forecast.replay_seconds += evictor.goal().offload.one_way_seconds(evictor.liveness()[value].bytes);
    return true;
  }

  void load(ValueId value, int64_t /*level_bytes*/) override {
    const int64_t bytes = evictor.liveness()[value].bytes;
    forecast.peak_bytes = std::max(forecast.peak_bytes, live_bytes() + bytes);
    forecast.replay_seconds += evictor.goal().offload.one_way_seconds(bytes);
  }

  void move_to(int64_t baseline_bytes) {
    baseline_bytes_ = baseline_bytes;
    evictor.make_room(0);
    forecast.peak_bytes = std::max(forecast.peak_bytes, live_bytes());
  }

  /// Stops early once it is over `limit_bytes`, or thrashes while there is a limit.
  void run_backward(MemoryTarget target, int64_t limit_bytes) {
    const Backwards& backwards = evictor.liveness().trace().backwards;
    for (const ValueId value : evictor.liveness().trace().leaving) evictor.on_program_release(value);
    evictor.begin_backward(target);
    if (backwards.repeat && !run_pass(/*retains_graph=*/true, /*is_later=*/false, limit_bytes)) return;
    run_pass(backwards.last_retains_graph, backwards.repeat, limit_bytes);
  }

  /// Returns whether it ran to its end.
  bool run_pass(bool retains_graph, bool is_later, int64_t limit_bytes) {
    const Liveness& liveness = evictor.liveness();
    evictor.begin_pass();
    std::vector<ValueId> saved;
    for (OpId op = liveness.op_count() - 1; op >= 0; --op) {
      if (is_later && liveness.trace().backwards.is_left_behind(op)) continue;
      saved.clear();
      liveness.for_each_saved(op, [&](ValueId value) { saved.push_back(value); });
      std::ranges::reverse(saved);
      const Baseline& baseline = liveness.trace().ops[op].baseline;
      const int64_t later_bytes = is_later ? liveness.trace().backwards.later_bytes_at(op) : 0;
      move_to(baseline.waiting_bytes + later_bytes);
      for (const ValueId value : saved) {
        touch(value);
        evictor.fetch(value, op);
      }
      move_to(baseline.backward_bytes + later_bytes);
      if (retains_graph) {
        evictor.end_node();
      } else {
        for (const ValueId value : saved) evictor.on_autograd_release(value, op);
      }
      forecast.thrashes = forecast.thrashes || evictor.is_thrashing();
      forecast.depends_on_luck = liveness.trace().backwards.repeat && evictor.has_gambled();
      if (limit_bytes != kUnlimited && !forecast.fits(limit_bytes)) return false;
    }
    return true;
  }

  Evictor evictor;
  Forecast forecast;

 private:
  void touch(ValueId value) {
    if (!touched_.empty()) touched_[value] = true;
  }

  int64_t baseline_bytes_ = 0;
  std::vector<bool> touched_;  ///< By value: whether backward has read it. Empty if only a backward is simulated.
};

Forecast forecast_backward(const Evictor& evictor, MemoryTarget target) {
  DryRun run(evictor);
  run.run_backward(target, target.bytes);
  return std::move(run.forecast);
}

}  // namespace

int64_t backward_floor_bytes(const Liveness& liveness) {
  int64_t floor_bytes = 0;
  std::vector<OpId> counted_for(liveness.value_count(), kNone);
  for (OpId op = 0; op < liveness.op_count(); ++op) {
    int64_t bytes = liveness.trace().ops[op].baseline.backward_bytes + liveness.trace().backwards.later_bytes_at(op);
    liveness.for_each_saved(op, [&](ValueId value) {
      if (!liveness[value].in_program && std::exchange(counted_for[value], op) != op) bytes += liveness[value].bytes;
    });
    floor_bytes = std::max(floor_bytes, bytes);
  }
  return floor_bytes;
}

Simulator::Simulator(const Trace& trace) : trace_(&trace) {
  std::vector<bool> overwritten(trace.values.size());
  for (OpId op = 0; op < std::ssize(trace.ops); ++op) {
    // If the value is released only after the write, what lives on is a copy that autograd made.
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

  std::vector<int64_t> backward_source_bytes(trace.ops.size());
  std::vector<ValueId> last_counted(trace.ops.size(), kNone);
  for (ValueId id = 0; id < std::ssize(trace.values); ++id) {
    const Value& value = trace.values[id];
    source_bytes_ += value.source_bytes;
    for (const OpId by : value.saved_by) {
      if (std::exchange(last_counted[by], id) != id) backward_source_bytes[by] += value.source_bytes;
    }
  }
  for (OpId op = 0; op < std::ssize(trace.ops); ++op) {
    int64_t forward_bytes = 0;
    for (const ValueId input : trace.ops[op].inputs) forward_bytes += trace.values[input].source_bytes;
    source_working_set_bytes_ = std::max({source_working_set_bytes_, forward_bytes, backward_source_bytes[op]});
  }
}

Forecast Simulator::run(const Goal& goal, std::shared_ptr<const Plan> plan) const {
  return run_step(goal, std::move(plan), /*catch_up=*/nullptr, /*stop_early=*/false);
}

Forecast Simulator::attempt(const Goal& goal, std::shared_ptr<const Plan> plan) const {
  return run_step(goal, std::move(plan), /*catch_up=*/nullptr, /*stop_early=*/true);
}

Forecast Simulator::attempt_catching_up(const Goal& goal, const Plan& plan) const {
  return run_step(goal, /*plan=*/nullptr, &plan, /*stop_early=*/true);
}

Forecast Simulator::run_step(const Goal& goal, std::shared_ptr<const Plan> plan, const Plan* catch_up,
                             bool stop_early) const {
  std::optional<Trace> varied;
  if (plan != nullptr && !plan->variants.empty()) varied = with_variants(*trace_, plan->variants);
  const Trace& trace = varied ? *varied : *trace_;
  DryRun run(trace, goal);
  run.forecast.source_bytes = source_bytes_;
  run.forecast.source_working_set_bytes = source_working_set_bytes_;
  const double variant_seconds = varied ? extra_seconds(*trace_, plan->variants) : 0;
  Evictor& evictor = run.evictor;
  const Liveness& liveness = evictor.liveness();
  evictor.follow(std::move(plan), /*exact=*/true);
  const int64_t limit_bytes = stop_early ? evictor.settings().target_bytes : kUnlimited;

  const auto add_sources = [&] {
    const auto values = static_cast<ValueId>(trace.values.size());
    while (liveness.value_count() < values && trace.values[liveness.value_count()].producer == kNone)
      evictor.add_source();
  };
  const auto add_ops_before = [&](OpId end) {
    while (liveness.op_count() < end) {
      run.move_to(trace.ops[liveness.op_count()].baseline.forward_bytes);
      evictor.add_op();
      add_sources();
    }
  };
  add_sources();
  for (const Event& event : events_) {
    add_ops_before(event.kind == Event::Kind::kSave ? event.op + 1 : event.op);
    if (run.forecast.peak_bytes > limit_bytes) break;
    if (event.kind == Event::Kind::kSave) {
      // The trace has only a value's first release, so a save by a later operator may find the value gone.
      const Liveness::ValueState& state = liveness[event.value];
      if (state.in_program || state.held_or_stored() || state.wanted()) evictor.save(event.value, event.by);
    } else if (event.kind == Event::Kind::kOverwrite && !evictor.is_relied_on(event.value)) {
      evictor.discard(event.value);
    } else {
      evictor.on_program_release(event.value);
    }
  }
  if (run.forecast.peak_bytes <= limit_bytes) {
    add_ops_before(static_cast<OpId>(trace.ops.size()));
    if (catch_up != nullptr) evictor.catch_up(*catch_up);
    const MemoryTarget limit{.bytes = limit_bytes, .is_stated = catch_up != nullptr};
    run.run_backward(stop_early ? limit : choose_backward_target(evictor), limit_bytes);
    // Backward has released every saved value, so the optimiser's peak is its baseline alone.
    run.forecast.peak_bytes = std::max(run.forecast.peak_bytes, trace.optimizer_bytes);
  }
  run.forecast.replay_seconds += variant_seconds;
  constexpr int64_t kSetUpWork = 50;
  run.forecast.work +=
      kSetUpWork + (trace.backwards.repeat ? 6 : 4) * int64_t{liveness.op_count()} + liveness.walked_ops() / 2;
  return std::move(run.forecast);
}

std::optional<MemoryTarget> target_within(const Evictor& evictor, int64_t bytes) {
  const Liveness& liveness = evictor.liveness();
  MemoryTarget target{.bytes = bytes, .is_stated = evictor.settings().budget_bytes.has_value()};
  // The usual case of a generous budget needs no forecast.
  if (liveness.pending_replays() == 0 && liveness.stored_bytes() == 0 && liveness.trace().leaving.empty()) {
    const std::vector<int64_t>& later_bytes = liveness.trace().backwards.later_bytes;
    const int64_t room_bytes =
        bytes - liveness.held_bytes() - (later_bytes.empty() ? 0 : std::ranges::max(later_bytes));
    const auto has_room = [&](const Op& op) {
      return std::max(op.baseline.waiting_bytes, op.baseline.backward_bytes) <= room_bytes;
    };
    if (std::all_of(liveness.trace().ops.begin(), liveness.trace().ops.begin() + liveness.op_count(), has_room))
      return target;
  }
  if (backward_floor_bytes(liveness) > bytes) return std::nullopt;
  // Greedy choices that fail at one level may succeed at a lower one.
  for (const double share : {0.0, 1.0 / 64, 1.0 / 32, 1.0 / 16}) {
    target.bytes = bytes - share_of(bytes, share);
    DryRun run(evictor);
    run.run_backward(target, bytes);
    if (run.forecast.fits(bytes)) return target;
    if (run.forecast.thrashes) break;
  }
  return std::nullopt;
}

MemoryTarget target_for_second_pass(const Evictor& evictor) {
  const int64_t budget_bytes = evictor.settings().target_bytes;
  // There is no refusing it any more, so this goes further down than `target_within`.
  for (const double share : {0.0, 1.0 / 64, 1.0 / 32, 1.0 / 16, 1.0 / 8, 1.0 / 4, 1.0 / 2}) {
    const MemoryTarget target{.bytes = budget_bytes - share_of(budget_bytes, share), .is_stated = true};
    DryRun run(evictor);
    run.evictor.aim_at(target);
    run.run_pass(evictor.liveness().trace().backwards.last_retains_graph, /*is_later=*/true, kUnlimited);
    if (run.forecast.thrashes) break;
    if (run.forecast.peak_bytes <= budget_bytes) return target;
  }
  return evictor.target();
}

bool fits_after_catching_up(const Evictor& evictor, const Plan& plan, int64_t baseline_bytes) {
  const int64_t bytes = evictor.settings().target_bytes;
  DryRun run(evictor);
  run.move_to(baseline_bytes);
  run.evictor.catch_up(plan);
  return run.forecast.fits(bytes) && target_within(run.evictor, bytes);
}

MemoryTarget choose_backward_target(const Evictor& evictor) {
  const Policy::Settings& settings = evictor.settings();
  if (!settings.evicts_on_demand || evictor.liveness().op_count() == 0) return {};
  const int64_t requested_bytes = settings.target_bytes;
  if (requested_bytes != kUnlimited) {
    if (const auto target = target_within(evictor, requested_bytes)) return *target;
  }

  // Without a budget the level itself comes from the baselines, so backward has to count memory by them too.
  const bool by_baselines = !settings.budget_bytes;
  const auto fits = [&](int64_t bytes) { return forecast_backward(evictor, {bytes, by_baselines}).fits(bytes); };
  // A level below the peak of forward or of the optimiser wouldn't lower the step's peak.
  int64_t low = std::max({evictor.forward_peak_bytes(), evictor.liveness().trace().optimizer_bytes,
                          backward_floor_bytes(evictor.liveness()), int64_t{1}});
  if (settings.budget_bytes) low = std::max(low, requested_bytes);
  if (low != requested_bytes && fits(low)) return {low, by_baselines};
  int64_t high = std::max(low, forecast_backward(evictor, {}).peak_bytes);
  // The search is too coarse to be trusted with staying under plain PyTorch's peak.
  const int64_t plain_bytes = peak_without_evictions(evictor.liveness().trace());
  if (low < plain_bytes && plain_bytes < high && fits(plain_bytes)) high = plain_bytes;
  constexpr double kPrecisionShare = 1.0 / 32;
  while (high - low > share_of(high, kPrecisionShare) + 1) {
    const auto middle =
        std::max(low + 1, static_cast<int64_t>(std::sqrt(static_cast<double>(low) * static_cast<double>(high))));
    (fits(middle) ? high : low) = middle;
  }
  return {high, by_baselines};
}

}  // namespace slimgrad::detail::plan
