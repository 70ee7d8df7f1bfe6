// Runs steps with byte counters in place of tensors, to see what they would hold and replay.
#pragma once

#include <memory>
#include <vector>

#include "plan/evictor.h"

namespace slimgrad::detail::plan {

struct Forecast {
  int64_t peak_bytes = 0;
  double replay_seconds = 0;  ///< All time beyond plain PyTorch's: replays, transfers and variants.
  bool thrashes = false;
  /// Each of several backwards reaches only a part of the graph, so their evictions differ from those simulated. A
  /// forecast of them must not depend on luck: see `Evictor::has_gambled`.
  bool depends_on_luck = false;
  /// For each value, what became of it before backward first fetched it or a replay read it. Never Treatment::kEvict.
  std::vector<Treatment> treatments;
  /// Sources are no part of `peak_bytes`. These are all of them, and the most that one operator's forward or backward
  /// reads: what would have to be in memory at once if the others were paged out.
  int64_t source_bytes = 0;
  int64_t source_working_set_bytes = 0;
  /// Operators recorded, replayed and walked over: what the simulation cost.
  int64_t work = 0;

  [[nodiscard]] bool fits(int64_t bytes) const { return peak_bytes <= bytes && !thrashes && !depends_on_luck; }
};

/// Runs whole steps of one trace, which outlives it.
class Simulator {
 public:
  explicit Simulator(const Trace& trace);

  /// The step as a Scheduler would run it, following `plan` and its variants exactly if there is one.
  [[nodiscard]] Forecast run(const Goal& goal, std::shared_ptr<const Plan> plan = nullptr) const;

  /// The same, but it stops as soon as it is clear that the step doesn't fit the goal's budget.
  [[nodiscard]] Forecast attempt(const Goal& goal, std::shared_ptr<const Plan> plan = nullptr) const;

  /// The same for a step without a plan, which catches up with `plan` after forward. See Note [Catching up].
  [[nodiscard]] Forecast attempt_catching_up(const Goal& goal, const Plan& plan) const;

 private:
  struct Event {
    enum class Kind { kRelease, kOverwrite, kSave };
    OpId op;  ///< A save comes right after this operator, and the other events right before it.
    Kind kind;
    ValueId value;
    OpId by = kNone;
  };

  [[nodiscard]] Forecast run_step(const Goal& goal, std::shared_ptr<const Plan> plan, const Plan* catch_up,
                                  bool stop_early) const;

  const Trace* trace_;
  std::vector<Event> events_;
  int64_t source_bytes_ = 0;
  int64_t source_working_set_bytes_ = 0;
};

/// A lower bound on backward's peak: the most that one operator's backward needs, with the values that it saved.
int64_t backward_floor_bytes(const Liveness& liveness);

/// A target with which backward, from the state of `evictor`, stays within `bytes` without thrashing.
std::optional<MemoryTarget> target_within(const Evictor& evictor, int64_t bytes);

/// A target with which the second of two backwards stays within the budget, from the state that the first has really
/// left. If there is none, it is the present one.
MemoryTarget target_for_second_pass(const Evictor& evictor);

/// Whether it stays within the budget if it first catches up with `plan`, while the program holds `baseline_bytes`.
bool fits_after_catching_up(const Evictor& evictor, const Plan& plan, int64_t baseline_bytes);

/// The policy's target if backward can stay under it, or else about the lowest level that it can stay under.
MemoryTarget choose_backward_target(const Evictor& evictor);

}  // namespace slimgrad::detail::plan
