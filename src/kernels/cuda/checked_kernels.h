// The CUDA kernels on tensors, for as long as they can be trusted.
//
// A GPU, its driver and the compiler meet for the first time on the user's machine. So before their first use the
// kernels are compared there with the ATen forms, which take over for good if they differ or a launch fails.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <string>

#include "kernels/cuda/job.h"

namespace slimgrad::detail::cuda {

/// What runs the jobs: a GPU, or the host in tests.
class Launcher {
 public:
  virtual ~Launcher() = default;

  /// Returns null, or why it couldn't.
  virtual const char* launch(const Job& job) = 0;

  /// False while results can't be waited for, as during the capture of a CUDA graph.
  virtual bool may_wait() = 0;
};

/// The kernels of one device. Any thread may call them.
class CheckedKernels {
 public:
  CheckedKernels(c10::Device device, std::unique_ptr<Launcher> launcher);

  [[nodiscard]] c10::Device device() const { return device_; }

  /// Whether the kernels serve `dtype`. The first call that may wait runs the check, and warns if it fails.
  bool serve(at::ScalarType dtype);

  /// For dense tensors of a type that they `serve`, with undefined ones where `Job` has nulls. False means that the
  /// launch failed, and `result` is still to be computed.
  bool run(Operation operation, const at::Tensor& x, const at::Tensor& bits, const at::Tensor& result,
           double scale = 1);

 private:
  enum class State { kUnchecked, kChecking, kTrusted, kSetAside };

  void check();
  void compare(at::ScalarType dtype, int64_t offset);
  void compare_hash(int64_t offset);
  const char* launch(Operation operation, const at::Tensor& x, const at::Tensor& bits, const at::Tensor& result,
                     double scale);
  void step_aside(const std::string& reason);

  c10::Device device_;
  std::unique_ptr<Launcher> launcher_;
  std::atomic<State> state_ = State::kUnchecked;
};

}  // namespace slimgrad::detail::cuda
