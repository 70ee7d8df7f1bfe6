// What becomes of a step that doesn't stay within its budget or limit: an error in forward, or a warning.
//
// Note [A limit is real memory]
// A budget counts the tensors that a step allocates. A limit is turned into a budget, but that is only a means: the
// step's records and malloc's overhead take memory too, and gradients that the program frees after forward give some
// back. So the budget is worked out again as the step goes, and on the CPU a step is over its limit only if resident
// memory was. Since the system may kill a process there, forward is stopped before an allocation that would pass the
// limit. The rest of the step is unknown then, so a step that needs little is let run to the end for its advice.
#pragma once

#include <slimgrad/scope.h>

#include "budget/memory_profile.h"
#include "budget/plan_cache.h"
#include "torch/allocation_error.h"

namespace slimgrad::detail {

class ScopeState;

/// Thrown out of an allocation. The dispatcher turns it into a BudgetError once the kernel has been left.
struct OverLimit final : AllocationError {
  explicit OverLimit(int64_t bytes) : bytes(bytes) {}

  int64_t bytes;  ///< What the step would have held.
};

/// Owned by a Step, and called under its lock.
class Overflow {
 public:
  Overflow(c10::Device device, const MemoryProfile& memory) : device_(device), memory_(memory) {}

  /// `scope` takes part in the step, and allows it `budget_bytes`, or any amount if that is 0. The scope that allows
  /// the least decides what an overflow leads to.
  void add_scope(const std::shared_ptr<ScopeState>& scope, int64_t budget_bytes);

  /// These three need a scope that has a budget or a limit.
  [[nodiscard]] const ScopeOptions& options() const;
  [[nodiscard]] bool raises() const { return options().on_overflow == OnOverflow::kRaise; }
  void warn(int64_t over_bytes, int64_t over_between_steps_bytes) const;

  [[nodiscard]] bool has_limit() const { return has_limit_; }

  /// The budget that the limit leaves the step now.
  int64_t measure_budget();

  /// Whether forward must stop rather than allocate `bytes`.
  [[nodiscard]] bool must_stop(int64_t bytes) const;
  [[nodiscard]] BudgetError error_for(const OverLimit& over, const std::string& place) const;

  /// Brings `over_bytes` up to date, and returns it.
  int64_t measure_over_bytes();
  [[nodiscard]] int64_t over_bytes() const { return over_bytes_; }

  /// The error for a forward that has ended, if the process has passed the limit in it, or does between steps.
  std::optional<BudgetError> check_limit();
  /// The error for a step whose twin overshot, unless a plan promises that this one won't.
  [[nodiscard]] std::optional<BudgetError> check_known(const PlanMatch& match, const plan::Goal& goal) const;

  /// Tells the scope how the step went. Returns by how much the process was over the limit before the step began.
  int64_t end_backward(const PlanMatch& match);
  void end_step() const;

 private:
  void set_room(int64_t bytes);
  [[nodiscard]] BudgetError make_error(const std::string& reason, int64_t peak_bytes, int64_t over_bytes) const;

  c10::Device device_;
  const MemoryProfile& memory_;
  std::shared_ptr<ScopeState> scope_;
  bool has_limit_ = false;
  int64_t first_budget_bytes_ = 0;
  int64_t others_budget_bytes_ = std::numeric_limits<int64_t>::max();
  int64_t room_bytes_ = 0;  // what the step may hold before the process reaches its limit, apart from the slack
  int64_t most_room_bytes_ = 0;
  int64_t room_after_trim_bytes_ = 0;
  int64_t first_deficit_bytes_ = 0;  // how far into the slack, or beyond, the process was before the step began
  int64_t over_bytes_ = 0;
};

}  // namespace slimgrad::detail
