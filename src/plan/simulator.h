// Steps run on counters, to see what they would hold and replay.
#pragma once

#include <memory>
#include <vector>

#include "plan/evictor.h"

namespace slimgrad::detail::plan {

struct Forecast {
  int64_t peak_bytes = 0;
  double replay_seconds = 0;  ///< With transfers.
  bool thrashes = false;
  /// For each value, whether it was let go of before backward first asked for it or replayed from it.
  std::vector<bool> evicted;
  /// Operators recorded, replayed and walked over: what the simulation cost.
  int64_t work = 0;

  [[nodiscard]] bool fits(int64_t bytes) const { return peak_bytes <= bytes && !thrashes; }
};

/// Runs whole steps of one trace, which outlives it.
class Simulator {
 public:
  explicit Simulator(const Trace& trace);

  /// The step as a Scheduler would run it, following `plan` exactly if there is one.
  [[nodiscard]] Forecast run(const Goal& goal, std::shared_ptr<const Plan> plan = nullptr) const;

  /// The same, but it stops as soon as it is clear that the step doesn't fit the goal's budget.
  [[nodiscard]] Forecast attempt(const Goal& goal, std::shared_ptr<const Plan> plan = nullptr) const;

 private:
  struct Event {
    enum class Kind { kRelease, kOverwrite, kSave };
    OpId op;  ///< A save comes right after it, and the others right before.
    Kind kind;
    ValueId value;
    OpId by = kNone;
  };

  [[nodiscard]] Forecast run_step(const Goal& goal, std::shared_ptr<const Plan> plan, bool stop_early) const;

  const Trace* trace_;
  std::vector<Event> events_;
};

/// Whether backward, from the state of `keeper`, stays within `bytes` without thrashing.
bool backward_stays_within(const Evictor& evictor, int64_t bytes);

/// What the goal asks for if backward can keep to it, or else about the least that it can.
Aim choose_aim(const Evictor& evictor);

}  // namespace slimgrad::detail::plan
