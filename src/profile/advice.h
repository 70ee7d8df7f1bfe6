// From a profile's figures to what the user should type.
#pragma once

#include "profile/forecast.h"

namespace slimgrad::detail {

/// Who asked for the profile, which decides the language of the lines to type.
struct Audience {
  enum class Kind { kCpp, kPython, kCommand };
  Kind kind = Kind::kCpp;
  std::string script;  ///< For the command: the script and its arguments, quoted for a shell.
};

/// What advice rests on, beside the profile's own fields.
struct Evidence {
  c10::Device device = at::kCPU;
  const ObservedStep* recorded = nullptr;
  const Forecaster* forecaster = nullptr;  ///< Null if no step like the profile's was recorded.
  int64_t resting_limit_bytes = 0;         ///< See `resting_limit_after`.
  /// How many times larger than the recorded step the profile's own is.
  double growth = 1;
  /// How far above its start a step had got when memory ran out, if it did.
  std::optional<int64_t> fatal_peak_bytes = std::nullopt;
  bool failed_at_least_budget = false;
};

/// Whether a budget can help, in a sentence or two, and then the lines to type.
std::string advise(const Profile& profile, const Evidence& evidence, const Audience& audience);

}  // namespace slimgrad::detail
