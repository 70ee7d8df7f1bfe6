// A profile takes two runs of a step: one measured as it is, and one recorded at the least budget to predict from.
#pragma once

#include "profile/advice.h"

namespace slimgrad::detail {

/// The figures of a step as it ran, with no forecasts and no words.
Profile describe(const ObservedStep& step);

/// The figures that a recorded step would have had without slimgrad, as far as they can be estimated. The timeline's
/// bytes stay those of the recording.
Profile describe_as_plain(const ObservedStep& recorded);

/// Adds the saved tensors, the forecasts and the advice to the figures of `timed`.
void add_predictions(Profile& profile, const ObservedStep& timed, Evidence evidence, const Audience& audience);

/// Measures `step`, and records `trial`, which is the same step, as a trial run.
Profile profile_step(const std::function<void()>& step, const std::function<void()>& trial,
                     std::optional<c10::Device> device, const std::function<Holdings()>& holdings,
                     const Audience& audience);

}  // namespace slimgrad::detail
