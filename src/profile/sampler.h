// Live bytes through one step, measured without changing it.
#pragma once

#include <atomic>
#include <chrono>

#include "memory/meter.h"
#include "profile/holdings.h"
#include "torch/progress.h"

namespace slimgrad::detail {

/// One operator or one node of backward, with the stretch before it. Bytes are as the meter counts them.
struct Sample {
  double seconds = 0;  ///< When it ended.
  Profile::Phase phase = Profile::Phase::kForward;
  int64_t start_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t new_gradient_bytes = 0;
  int64_t old_gradient_bytes = 0;  ///< Of the known weights: what is left of those from before the step.
};

struct Timeline {
  std::vector<Sample> samples;
  double forward_seconds = 0;  ///< In operators.
  int64_t resident_bytes = 0;
  int64_t new_gradient_bytes = 0;   ///< Of those that outlived the step.
  std::vector<at::Tensor> trained;  ///< The leaves that got a gradient and outlived the step.
};

/// Follows the thread that makes it, until `finish`.
class Sampler final : private ProgressListener {
 public:
  Sampler(c10::Device device, Meter& meter, c10::ArrayRef<at::Tensor> weights);

  [[nodiscard]] bool has_seen_backward() const { return has_seen_backward_; }
  Timeline finish();

 private:
  using Clock = std::chrono::steady_clock;

  /// Weak references, since holding anything would change what is measured.
  class Gradients {
   public:
    void add(const at::Tensor& gradient, c10::Device device);
    int64_t live_bytes();

   private:
    std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, int64_t>> storages_;
  };

  void before_work(bool in_backward) override;
  void after_work(bool built_graph) override;
  void after_gradient(const at::Tensor& leaf, bool is_new) override;
  void wait_for_device();
  void take_sample();
  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  c10::Device device_;
  Meter& meter_;
  Residence residence_before_;
  Gradients old_gradients_;
  Gradients new_gradients_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> trained_;
  std::atomic<bool> has_seen_backward_ = false;

  Timeline timeline_;
  Sample next_;
  double work_start_seconds_ = 0;
  double residence_due_seconds_ = 0;
  Clock::time_point start_ = Clock::now();
  std::optional<ProgressGuard> guard_;
};

}  // namespace slimgrad::detail
