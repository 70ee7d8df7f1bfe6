// Which new tensors are paged, and the way from PyTorch's operators to the pager of their device.
#pragma once

#include "paging/pager.h"
#include "torch/list_operators.h"

namespace slimgrad::detail {

/// While it lives, every thread's large results go to `place` at once, but for those of a step. Any thread may end it.
class Births {
 public:
  explicit Births(std::shared_ptr<Place> place);
  ~Births();
  Births(const Births&) = delete;
  Births& operator=(const Births&) = delete;

  [[nodiscard]] Place& place() const { return *place_; }

 private:
  std::shared_ptr<Place> place_;
  std::shared_ptr<OperatorsWatched> watch_ = watch_operators();
};

/// While any lives, a thread is in a scope, whose tensors are the tape's to manage. So none is born in a place.
class BirthsSuspended {
 public:
  BirthsSuspended();
  ~BirthsSuspended();
  BirthsSuspended(const BirthsSuspended&) = delete;
  BirthsSuspended& operator=(const BirthsSuspended&) = delete;
};

/// While it lives, `place` manages what this thread makes outside a forward: an optimiser's state and temporaries, or
/// DDP's buckets. So nothing has to be known about their maker. Any thread may end it.
class ResultsManaged {
 public:
  explicit ResultsManaged(std::shared_ptr<Place> place);

 private:
  std::shared_ptr<std::shared_ptr<Place>> place_;  // the thread refers to it weakly
  std::shared_ptr<OperatorsWatched> watch_ = watch_operators();
  FusedStepsInParts fused_;
};

/// While it lives, the gradients of managed weights are managed too.
std::unique_ptr<OperandWatch> watch_gradients();

}  // namespace slimgrad::detail
