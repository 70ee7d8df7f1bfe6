// Running a step for what it shows, and leaving no trace of it in any tensor.
#pragma once

#include <c10/util/FunctionRef.h>

#include <unordered_map>
#include <unordered_set>

#include "replay/undo_log.h"
#include "torch/intercept.h"

namespace slimgrad::detail {

/// Its destructor puts back the tensors, gradients and generators that `run` found and changed. Used by one thread.
///
/// A copy of the weights and the optimiser's state might not fit, so a large write outside grad mode is left out
/// instead. That changes the numbers that the step computes, which nobody reads, and not the memory that it takes.
class TrialRun final : private Interceptor {
 public:
  explicit TrialRun(c10::Device device);
  ~TrialRun() override;
  TrialRun(const TrialRun&) = delete;
  TrialRun& operator=(const TrialRun&) = delete;

  /// For a leaf whose gradient the step may clear before any operator has shown it to us.
  void remember_gradient(const at::Tensor& leaf);

  /// Also gives it a copy of its gradient to add to. That happens anyway when an operator first reads it.
  void adopt(const at::Tensor& leaf);

  void run(c10::function_ref<void()> function);

 private:
  struct Leaf {
    WeakTensor tensor;
    at::Tensor gradient;
    bool is_adopted = false;
    at::Tensor data;  // an optimiser or a moving average may assign to `.data`
  };

  void undo();
  void intercept(const OperatorCall& call) override;
  [[nodiscard]] bool is_old(const at::Tensor& tensor) const;
  [[nodiscard]] std::vector<at::Tensor> old_tensors_written_by(const OperatorCall& call) const;

  UndoLog undo_log_;
  std::unordered_map<const c10::TensorImpl*, Leaf> leaves_;
  std::unordered_set<const c10::StorageImpl*> leaf_storages_;
  std::unordered_set<const c10::StorageImpl*> new_storages_;  // no older one can have had the same address
};

}  // namespace slimgrad::detail
