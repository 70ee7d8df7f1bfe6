// A profile takes two runs of a step: one measured as it is, and one recorded to predict from.
#pragma once

#include "profile/recording.h"
#include "profile/sampler.h"

namespace slimgrad::detail {

/// For callers that only see a step begin and end. One thread makes, uses and destroys it.
class Profiler {
 public:
  void begin_measuring(std::optional<c10::Device> device, const Holdings& holdings);
  /// Replaces any earlier measurement.
  void end_measuring(const Holdings& holdings);

  void begin_recording();
  void end_recording();

  /// Of the run that has begun.
  [[nodiscard]] bool has_seen_backward() const { return sampler_ && sampler_->has_seen_backward(); }

  /// Of the runs that have ended.
  [[nodiscard]] Profile result() const;
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const std::vector<at::Tensor>& trained_leaves() const { return timeline_.trained; }

 private:
  void begin_sampling(c10::ArrayRef<at::Tensor> weights);
  Timeline end_sampling();
  void split_peak(Profile& profile) const;

  StepLog log_;
  c10::Device device_ = at::kCPU;
  std::unique_ptr<Meter> meter_;
  std::optional<Sampler> sampler_;
  std::optional<Recording> recording_;
  int64_t state_bytes_at_start_ = 0;

  Timeline timeline_;
  int64_t weight_bytes_ = 0;
  int64_t state_bytes_ = 0;
  int64_t new_state_bytes_ = 0;
  std::vector<FinishedStep> measured_steps_;  // those of the program's own scopes
  std::vector<FinishedStep> recorded_steps_;
};

/// Measures `step`, and records a trial run of it.
Profile profile_step(const std::function<void()>& step, std::optional<c10::Device> device,
                     const std::function<Holdings()>& holdings);

}  // namespace slimgrad::detail
