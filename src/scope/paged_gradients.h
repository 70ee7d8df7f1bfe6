// Taking paged gradients out of the estimate of a step's backward.
//
// The estimate counts every new gradient from where it is made to the end of backward. One that is paged leaves the
// step at once: see Note [Paging on demand].
#pragma once

#include <unordered_set>

#include "tape/tape.h"

namespace slimgrad::detail {

class ScopeState;

/// Owned by a Step, and called under its lock.
class PagedGradients {
 public:
  /// `scope` takes part in the step.
  void add_scope(ScopeState& scope);

  /// `op` has been recorded. A weight's gradient is complete after the backward of its first use.
  void add_operator(plan::OpId op, Arguments arguments);

  /// Lowers the baselines of a backward that has just been estimated.
  void leave_out_of(Tape& tape) const;
  [[nodiscard]] bool empty() const { return bytes_by_op_.empty(); }

 private:
  std::unordered_set<const c10::TensorImpl*> unused_weights_;
  std::vector<std::pair<plan::OpId, int64_t>> bytes_by_op_;
};

}  // namespace slimgrad::detail
