// The words and figures that a profile's table and its page share.
#pragma once

#include <slimgrad/profile.h>

#include "scope/table.h"

namespace slimgrad::detail {

/// With a point, whatever the locale.
std::string format_fixed(double number, int decimals);
std::string format_seconds(double seconds);

double share_of(int64_t part, int64_t whole);
std::string format_share(int64_t part, int64_t whole);
/// Such as "1.25x".
std::string time_ratio(const Profile& profile, const Profile::Forecast& forecast);

std::string_view name_of(Profile::Phase phase);

/// A module's name on one line. Code in no module has a name too.
std::string shown_module(std::string name);

/// Weights, optimiser state, gradients and activations at the peak.
int64_t total_bytes(const Profile& profile);

/// What was measured, in a sentence.
std::string headline(const Profile& profile);

/// Both begin with their headings.
TextTable split_table(const Profile& profile);
TextTable forecast_table(const Profile& profile);

}  // namespace slimgrad::detail
