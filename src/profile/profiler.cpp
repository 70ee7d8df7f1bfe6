#include "profile/profiler.h"

#include "profile/module_names.h"
#include "profile/optimizer_snapshot.h"
#include "profile/recording.h"
#include "profile/summary.h"
#include "profile/trial_run.h"

namespace slimgrad {
namespace detail {
namespace {

/// Of the forward that saved the most.
std::span<const Report::Row> saved_rows_of(const ObservedStep* step) {
  if (step == nullptr || step->scoped.empty()) return {};
  const auto saved_bytes = [](const FinishedStep& each) { return each.report->stats.plain_saved_bytes; };
  return std::ranges::max_element(step->scoped, {}, saved_bytes)->report->rows;
}

/// A C++ model's names are found only in the trial run, so `named` lends them if it saved the same tensors.
std::vector<Profile::SavedTensor> saved_tensors_of(std::span<const Report::Row> rows,
                                                   std::span<const Report::Row> named) {
  const bool are_alike = std::ranges::equal(rows, named, {}, &Report::Row::bytes, &Report::Row::bytes);
  std::vector<Profile::SavedTensor> saved;
  saved.reserve(rows.size());
  for (const Report::Row& row : rows) {
    const ModulePath& place = !row.place && are_alike ? named[saved.size()].place : row.place;
    saved.push_back({place ? *place : "", std::string(row.made_by), c10::str(row.dtype, at::IntArrayRef(row.sizes)),
                     row.bytes, std::string(name_of(row.treatment)), std::string(row.reason)});
  }
  std::ranges::stable_sort(saved, std::greater(), &Profile::SavedTensor::bytes);
  return saved;
}

void set_seconds(Profile& profile, double seconds) {
  const double scale = seconds / profile.timeline.back().seconds;
  for (Profile::Moment& moment : profile.timeline) moment.seconds *= scale;
  profile.seconds = profile.timeline.back().seconds;
}

}  // namespace

// Optimiser state that this step made is counted throughout, as the next step will have it.
Profile describe(const ObservedStep& step) {
  Profile profile{.resident_bytes = step.timeline.resident_bytes,
                  .has_scope = !step.scoped.empty(),
                  .weight_bytes = step.weight_bytes,
                  .optimizer_bytes = step.state_bytes};
  int64_t credit_bytes = 0;  // an accelerator's meter falls when something older is freed
  for (const Sample& sample : step.timeline.samples) {
    credit_bytes = std::max(credit_bytes, -sample.start_bytes);
    const int64_t live_bytes = sample.peak_bytes + credit_bytes;
    const int64_t state_bytes = sample.phase == Profile::Phase::kOptimizer ? step.new_state_bytes : 0;
    const int64_t activation_bytes = std::max<int64_t>(live_bytes - sample.new_gradient_bytes - state_bytes, 0);
    const int64_t gradient_bytes = sample.old_gradient_bytes + sample.new_gradient_bytes;
    profile.timeline.push_back({sample.seconds, sample.phase, gradient_bytes, activation_bytes});
    profile.peak_bytes = std::max(profile.peak_bytes, live_bytes);
    if (gradient_bytes + activation_bytes <= profile.gradient_bytes + profile.activation_bytes) continue;
    profile.gradient_bytes = gradient_bytes;
    profile.activation_bytes = activation_bytes;
    profile.peak_phase = sample.phase;
  }
  set_seconds(profile, unobserved_seconds(step));
  return profile;
}

Profile describe_as_plain(const ObservedStep& recorded) {
  Profile profile = describe(recorded);
  profile.has_scope = false;
  profile.words.is_estimate = true;
  set_seconds(profile, plain_seconds(recorded));

  const int64_t peak_bytes = recorded.plain_peak_bytes();
  profile.peak_bytes = std::max(profile.peak_bytes, peak_bytes);
  // Plain PyTorch peaks as backward begins, if activations matter at all.
  const auto turn = std::ranges::find(profile.timeline, Profile::Phase::kBackward, &Profile::Moment::phase);
  if (turn == profile.timeline.end()) return profile;
  int64_t missing_bytes = 0;
  for (const FinishedStep* step : recorded.trained()) {
    const Report& report = *step->report;
    missing_bytes =
        std::max(missing_bytes, report.stats.plain_saved_bytes - report.stats.kept_bytes + report.spared_by_loss_bytes);
  }
  const int64_t activation_bytes = std::min(peak_bytes, turn->activation_bytes + missing_bytes);
  const int64_t gradient_bytes = turn->gradient_bytes;
  if (gradient_bytes + activation_bytes > profile.gradient_bytes + profile.activation_bytes) {
    profile.gradient_bytes = gradient_bytes;
    profile.activation_bytes = activation_bytes;
    profile.peak_phase = Profile::Phase::kBackward;
  }
  return profile;
}

void add_predictions(Profile& profile, const ObservedStep& timed, Evidence evidence, const Audience& audience) {
  constexpr double kMostGrowth = 1.3;  // beyond this, the recorded step says too little about the profile's
  const ObservedStep* const recorded = evidence.growth <= kMostGrowth ? evidence.recorded : nullptr;
  profile.saved = saved_tensors_of(saved_rows_of(profile.has_scope ? &timed : recorded), saved_rows_of(recorded));
  evidence.device = timed.device;
  std::optional<Forecaster> forecaster;
  if (recorded != nullptr && !recorded->trained().empty()) {
    evidence.forecaster = &forecaster.emplace(*recorded, timed);
    profile.forecasts = forecaster->at_each_budget();
  }
  profile.words.advice = advise(profile, evidence, audience);
}

Profile profile_step(const std::function<void()>& step, const std::function<void()>& trial,
                     std::optional<c10::Device> device, const std::function<Holdings()>& holdings,
                     const Audience& audience) {
  StepLog log;
  ObservedStep measured = [&] {
    StepObserver observer(log, device, holdings());
    step();
    return observer.finish(holdings());
  }();
  measured.calibrate();
  const ObservedStep recorded = [&] {
    TrialRun trial_run(measured.device);
    for (const at::Tensor& leaf : measured.timeline.trained) trial_run.adopt(leaf);
    for (const at::Tensor& weight : holdings().weights) {
      if (weight.defined() && weight.is_leaf()) trial_run.remember_gradient(weight);  // the step may only clear it
    }
    StepObserver observer(log, measured.device, {});
    {
      const Recording recording;
      trial_run.run(trial);
    }
    return observer.finish(holdings());
  }();
  Profile profile = describe(measured);
  add_predictions(profile, measured, {.recorded = &recorded, .resting_limit_bytes = resting_limit_after(measured)},
                  audience);
  return profile;
}

}  // namespace detail

Profile profile(const std::function<void()>& step, const ProfileOptions& options) {
  TORCH_CHECK_VALUE(step, "slimgrad::profile: the step is an empty function.");
  const auto trial = [&] {
    const detail::OptimizerSnapshot snapshot(options.optimizer);
    std::optional<detail::ModuleNamer> namer;
    if (options.model != nullptr) namer.emplace(*options.model);
    step();
  };
  return detail::profile_step(step, trial, options.device, [&] { return detail::holdings_of(options); }, {});
}

}  // namespace slimgrad
