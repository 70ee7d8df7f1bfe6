#include "profile/observed_step.h"

#include "memory/limit.h"
#include "plan/planner.h"

namespace slimgrad::detail {

std::vector<const FinishedStep*> ObservedStep::trained() const {
  std::vector<const FinishedStep*> steps;
  for (const FinishedStep& step : scoped) {
    if (!step.trace.ops.empty()) steps.push_back(&step);
  }
  return steps;
}

void ObservedStep::calibrate() {
  const std::vector<Sample>& samples = timeline.samples;
  if (std::ranges::find(samples, Profile::Phase::kBackward, &Sample::phase) == samples.end()) return;
  overheads = measure_overheads();
}

int64_t ObservedStep::plain_peak_bytes() const {
  int64_t peak_bytes = 0;
  for (const Sample& sample : timeline.samples) {
    if (sample.phase != Profile::Phase::kOptimizer) peak_bytes = std::max(peak_bytes, sample.peak_bytes);
  }
  for (const FinishedStep* step : trained()) {
    const ScopeStats& stats = step->report->stats;  // what is dropped or packed is no part of a trace
    peak_bytes = std::max(peak_bytes, plan::peak_without_evictions(step->trace) + stats.dropped_bytes +
                                          stats.packed_bytes + step->report->spared_by_loss_bytes);
  }
  return peak_bytes;
}

StepObserver::StepObserver(StepLog& log, std::optional<c10::Device> device, const Holdings& holdings)
    : log_(log),
      device_(device_to_watch(device, holdings.weights)),
      state_bytes_at_start_(bytes_on(device_, holdings.optimizer_state)),
      meter_(Meter::start(device_)),
      sampler_(device_, *meter_, holdings.weights) {}

ObservedStep StepObserver::finish(const Holdings& holdings) {
  ObservedStep step{.device = device_, .timeline = sampler_.finish(), .scoped = log_.take()};
  step.weight_bytes = bytes_on(device_, holdings.weights);
  for (const at::Tensor& weight : holdings.weights) {
    step.largest_weight_bytes = std::max(step.largest_weight_bytes, bytes_on(device_, weight));
  }
  step.state_bytes = bytes_on(device_, holdings.optimizer_state);
  step.new_state_bytes = std::max<int64_t>(step.state_bytes - state_bytes_at_start_, 0);
  return step;
}

int64_t resting_limit_after(const ObservedStep& step) {
  trim_malloc();
  // New gradients are part of a budget, so they mustn't be counted here too.
  return limit_shortfall(step.device, /*limit_bytes=*/0, /*budget_bytes=*/0, step.timeline.new_gradient_bytes);
}

}  // namespace slimgrad::detail
