// What a transfer costs beside a replay.
#pragma once

#include "offload/backend.h"

namespace slimgrad::detail {

/// One way, in the seconds of rules/cost.h: the time of a round trip through `store` is set against that of a matrix
/// product on `device`. It is measured once in a process for each place and device. Zero if the store has no room.
double transfer_seconds_per_byte(OffloadBackend& store, c10::Device device);

}  // namespace slimgrad::detail
