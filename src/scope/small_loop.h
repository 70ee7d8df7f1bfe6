// Noticing a loop over small tensors, in a step without a budget.
//
// Note [Small loops]
// Recording an operator takes a few microseconds, which is as long as the operator itself takes on a small tensor.
// Without a budget a scope makes only the savings that cost next to nothing, and in a recurrent cell or an ODE solver
// on such tensors there are none. So once one weight has been used many times with no large tensor in between,
// operators are left to PyTorch until one returns a large tensor.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <atomic>

#include "rules/op_rule.h"
#include "torch/view.h"

namespace slimgrad::detail {

/// Part of a Step, and changed under its lock.
class SmallLoop {
 public:
  static bool has_large(Arguments results);

  /// An operator has been recorded.
  void add(const OpRule& rule, Arguments arguments, Arguments results);
  void end();

  [[nodiscard]] bool is_running() const { return is_running_; }

 private:
  struct Weight {
    WeakStorage storage;  // keeps the key from being reused
    int uses = 0;
  };

  ska::flat_hash_map<const c10::StorageImpl*, Weight> weights_;
  std::atomic<bool> is_running_ = false;
};

}  // namespace slimgrad::detail
