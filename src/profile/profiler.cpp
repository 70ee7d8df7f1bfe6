#include "profile/profiler.h"

#include "profile/forecast.h"
#include "profile/optimizer_snapshot.h"
#include "profile/trial_run.h"

namespace slimgrad {
namespace detail {
namespace {

/// Of the step that saved the most.
std::vector<Profile::SavedTensor> saved_tensors_of(const std::vector<FinishedStep>& steps) {
  if (steps.empty()) return {};
  const auto largest =
      std::ranges::max_element(steps, {}, [](const auto& step) { return step.report->stats.plain_saved_bytes; });
  std::vector<Profile::SavedTensor> saved;
  saved.reserve(largest->report->rows.size());
  for (const Report::Row& row : largest->report->rows) {
    saved.push_back({row.place ? *row.place : "", std::string(row.made_by),
                     c10::str(row.dtype, at::IntArrayRef(row.sizes)), row.bytes, std::string(name_of(row.treatment)),
                     std::string(row.reason)});
  }
  std::ranges::stable_sort(saved, std::greater(), &Profile::SavedTensor::bytes);
  return saved;
}

}  // namespace

void Profiler::begin_sampling(c10::ArrayRef<at::Tensor> weights) {
  meter_ = Meter::start(device_);
  sampler_.emplace(device_, *meter_, weights);
}

Timeline Profiler::end_sampling() {
  Timeline timeline = sampler_.value().finish();
  sampler_.reset();
  meter_.reset();
  return timeline;
}

void Profiler::begin_measuring(std::optional<c10::Device> device, const Holdings& holdings) {
  device_ = device_to_watch(device, holdings.weights);
  state_bytes_at_start_ = bytes_on(device_, holdings.optimizer_state);
  begin_sampling(holdings.weights);
}

void Profiler::end_measuring(const Holdings& holdings) {
  timeline_ = end_sampling();
  measured_steps_ = log_.take();
  weight_bytes_ = bytes_on(device_, holdings.weights);
  state_bytes_ = bytes_on(device_, holdings.optimizer_state);
  new_state_bytes_ = std::max<int64_t>(state_bytes_ - state_bytes_at_start_, 0);
}

void Profiler::begin_recording() {
  begin_sampling({});
  recording_.emplace();
}

void Profiler::end_recording() {
  recording_.reset();
  end_sampling();
  recorded_steps_ = log_.take();
}

// Optimiser state that this step made is counted throughout, as the next step will have it.
void Profiler::split_peak(Profile& profile) const {
  profile.weight_bytes = weight_bytes_;
  profile.optimizer_bytes = state_bytes_;
  int64_t credit_bytes = 0;  // an accelerator's meter falls when something older is freed
  for (const Sample& sample : timeline_.samples) {
    credit_bytes = std::max(credit_bytes, -sample.start_bytes);
    const int64_t live_bytes = sample.peak_bytes + credit_bytes;
    const int64_t state_bytes = sample.phase == Profile::Phase::kOptimizer ? new_state_bytes_ : 0;
    const int64_t activation_bytes = std::max<int64_t>(live_bytes - sample.new_gradient_bytes - state_bytes, 0);
    const int64_t gradient_bytes = sample.old_gradient_bytes + sample.new_gradient_bytes;
    profile.timeline.push_back({sample.seconds, sample.phase, gradient_bytes, activation_bytes});
    profile.peak_bytes = std::max(profile.peak_bytes, live_bytes);
    profile.seconds = sample.seconds;
    if (gradient_bytes + activation_bytes <= profile.gradient_bytes + profile.activation_bytes) continue;
    profile.gradient_bytes = gradient_bytes;
    profile.activation_bytes = activation_bytes;
    profile.peak_phase = sample.phase;
  }
}

Profile Profiler::result() const {
  Profile profile;
  split_peak(profile);
  profile.resident_bytes = timeline_.resident_bytes;
  profile.has_scope = !measured_steps_.empty();
  profile.saved = saved_tensors_of(profile.has_scope ? measured_steps_ : recorded_steps_);

  double seconds = profile.seconds;
  for (const FinishedStep& step : measured_steps_) seconds -= step.report->stats.recompute_seconds;
  std::vector<FinishedStep> trained = recorded_steps_;
  std::erase_if(trained, [](const FinishedStep& step) { return step.trace.ops.empty(); });
  profile.forecasts = forecast_budgets(trained, {seconds, timeline_.forward_seconds, device_.is_cpu()});
  return profile;
}

Profile profile_step(const std::function<void()>& step, std::optional<c10::Device> device,
                     const std::function<Holdings()>& holdings) {
  Profiler profiler;
  profiler.begin_measuring(device, holdings());
  step();
  profiler.end_measuring(holdings());

  TrialRun trial(profiler.device());
  for (const at::Tensor& leaf : profiler.trained_leaves()) trial.adopt(leaf);
  for (const at::Tensor& weight : holdings().weights) {
    if (weight.defined() && weight.is_leaf()) trial.remember_gradient(weight);  // the step may only clear it
  }
  profiler.begin_recording();
  trial.run(step);
  profiler.end_recording();
  return profiler.result();
}

}  // namespace detail

Profile profile(const std::function<void()>& step, const ProfileOptions& options) {
  TORCH_CHECK_VALUE(step, "slimgrad::profile: the step is an empty function.");
  bool is_measured = false;
  std::optional<detail::OptimizerSnapshot> snapshot;
  const auto measured_then_tried = [&] {
    if (std::exchange(is_measured, true)) snapshot.emplace(options.optimizer);
    step();
  };
  return detail::profile_step(measured_then_tried, options.device, [&] { return detail::holdings_of(options); });
}

}  // namespace slimgrad
