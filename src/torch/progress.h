// Following a step from outside, through the callbacks of PyTorch's profiler, which change nothing of how it runs.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimgrad::detail {

/// Hears of each operator that the program calls itself, and of each node of backward. Calls come one at a time, from
/// the guard's thread or from autograd's.
class ProgressListener {
 public:
  virtual ~ProgressListener() = default;
  virtual void before_work(bool in_backward) = 0;
  virtual void after_work(bool built_graph) = 0;

  /// Backward has added to the gradient of `leaf`, which `is_new` if there was none.
  virtual void after_gradient(const at::Tensor& leaf, bool is_new) = 0;
};

/// While it lives, `listener` follows this thread and the backwards that it starts. A process has one at a time.
class ProgressGuard {
 public:
  explicit ProgressGuard(ProgressListener& listener);
  ~ProgressGuard();
  ProgressGuard(const ProgressGuard&) = delete;
  ProgressGuard& operator=(const ProgressGuard&) = delete;

 private:
  uint64_t callback_;
};

}  // namespace slimgrad::detail
