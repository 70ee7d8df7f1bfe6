// What can be learned of one training step by watching it run.
#pragma once

#include "profile/overheads.h"
#include "profile/sampler.h"
#include "scope/step_log.h"

namespace slimgrad::detail {

struct ObservedStep {
  c10::Device device = at::kCPU;
  Timeline timeline;
  std::vector<FinishedStep> scoped;  ///< Its forwards and backwards that ran in a scope.
  int64_t weight_bytes = 0;
  int64_t largest_weight_bytes = 0;
  int64_t state_bytes = 0;
  int64_t new_state_bytes = 0;  ///< The part of the optimiser's state that this step made.
  Overheads overheads;          ///< None until `calibrate`.

  /// Measures `overheads`, unless the step ran no backward: there is then nothing to forecast, and a process that has
  /// run one, as the measurement does, can no longer fork children that train.
  void calibrate();

  /// The peak of forward and backward without slimgrad. If they ran in a scope, it is an estimate.
  [[nodiscard]] int64_t plain_peak_bytes() const;
  /// Those of `scoped` that ran backward.
  [[nodiscard]] std::vector<const FinishedStep*> trained() const;
};

/// The limit that would leave a budget of nothing to the step after `step`, which has just ended. To measure that, it
/// empties the C library's caches.
int64_t resting_limit_after(const ObservedStep& step);

/// Watches the thread that makes it until it finishes, or is destroyed.
class StepObserver {
 public:
  /// `log` outlives it. It must be older than the first entry into any scope of the step.
  StepObserver(StepLog& log, std::optional<c10::Device> device, const Holdings& holdings);

  [[nodiscard]] bool has_seen_backward() const { return sampler_.has_seen_backward(); }

  ObservedStep finish(const Holdings& holdings);

 private:
  StepLog& log_;
  c10::Device device_;
  int64_t state_bytes_at_start_;
  std::unique_ptr<Meter> meter_;
  Sampler sampler_;
};

}  // namespace slimgrad::detail
