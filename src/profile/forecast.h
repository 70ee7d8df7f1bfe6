// What a recorded step would hold and take at other budgets.
#pragma once

#include <slimgrad/profile.h>

#include <span>

#include "scope/step_log.h"

namespace slimgrad::detail {

/// A step that has run backward, with the higher of each baseline's expected and measured value: a new scope judges a
/// budget by the first, and must then keep it with the second.
plan::Trace as_first_step(const FinishedStep& step);

/// About the least budget that a new scope accepts and keeps, for a trace from `as_first_step`.
int64_t least_accepted_budget(const plan::Trace& trace);

/// What the clock said of a training step.
struct StepTimes {
  double seconds;           ///< Of all but replays.
  double forward_seconds;   ///< Of forward's operators.
  bool replays_were_timed;  ///< On an accelerator, only their launches are.
};

/// `steps` are its forwards and backwards, as a Recording saw them.
std::vector<Profile::Forecast> forecast_budgets(std::span<const FinishedStep> steps, const StepTimes& times);

}  // namespace slimgrad::detail
