#pragma once

#include "memory/meter.h"

namespace slimgrad::detail {

/// The first call puts a counting allocator in front of PyTorch's. While no meter lives, it only passes calls on.
std::unique_ptr<Meter> start_cpu_meter();

}  // namespace slimgrad::detail
