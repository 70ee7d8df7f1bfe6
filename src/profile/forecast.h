// What a recorded step would hold and take at other budgets.
#pragma once

#include <slimgrad/profile.h>

#include "profile/observed_step.h"

namespace slimgrad::detail {

/// A step that has run backward, with the higher of each baseline's expected and measured value: a new scope judges a
/// budget by the first, and must then keep it with the second.
plan::Trace as_first_step(const FinishedStep& step);

/// About the least budget that a new scope accepts and keeps, for a trace from `as_first_step`.
int64_t least_accepted_budget(const plan::Trace& trace, const plan::Offload& offload = {});

/// How long `step` would have taken if nobody had watched it.
double unobserved_seconds(const ObservedStep& step);

/// Likewise, and without its scopes.
double plain_seconds(const ObservedStep& step);

class Forecaster {
 public:
  /// `recorded` ran at the least budget, and has trained. `timed` is a run of the same step. Both outlive this.
  Forecaster(const ObservedStep& recorded, const ObservedStep& timed);

  [[nodiscard]] Profile::Forecast at(std::optional<int64_t> budget_bytes) const;
  /// With no budget, then with falling budgets, then with kMinBudget.
  [[nodiscard]] std::vector<Profile::Forecast> at_each_budget() const;

  /// About the least budget that a new scope accepts: as it is, with room to offload to, and with `exact=False`.
  [[nodiscard]] int64_t least_budget() const { return least_budget_; }
  [[nodiscard]] int64_t least_budget_with_offload() const;
  /// Empty unless it is much less than `least_budget`.
  [[nodiscard]] std::optional<int64_t> least_budget_with_tiles() const;

 private:
  std::vector<const FinishedStep*> steps_;
  const ObservedStep& timed_;
  double plain_seconds_;
  double seconds_per_modelled_second_;
  int64_t least_budget_ = 0;
};

/// `bytes`, rounded up to what `format_bytes` prints.
int64_t as_printed(int64_t bytes);

}  // namespace slimgrad::detail
