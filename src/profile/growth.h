// What a step would need at a large batch, from trials at small ones.
#pragma once

#include <span>

#include "plan/trace.h"
#include "profile/sampler.h"

namespace slimgrad::detail {

/// One run of the step.
struct Trial {
  int64_t batch = 0;
  std::vector<Sample> samples;
  std::vector<plan::Trace> traces;  ///< If it was recorded: see `as_first_step`.
};

// At a small batch the peak is often somewhere else than at a large one, so these follow each operator's growth by
// itself. `trials` has at least one, in rising order. Bytes are as their meter counted them.

/// The peak of the step, run as the trials were.
double predict_peak(std::span<const Trial> trials, int64_t batch);

/// The peak at the least budget that a scope accepts.
double predict_least_peak(std::span<const Trial> trials, int64_t batch);

}  // namespace slimgrad::detail
