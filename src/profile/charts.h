// A profile's two pictures, as SVG. The page's style sheet gives them their colours.
#pragma once

#include <slimgrad/profile.h>

#include "profile/markup.h"

namespace slimgrad::detail {

/// Live bytes over time, stacked by what they are.
Markup timeline_chart(const Profile& profile);

/// Predicted time over predicted peak.
Markup forecast_chart(const Profile& profile);

}  // namespace slimgrad::detail
