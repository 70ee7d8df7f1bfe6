// From the most that a process may hold to the budget of one step.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>
#include <optional>

namespace slimgrad::detail {

/// What a step that begins now may allocate, at least one byte. Without a limit, it is what the device has left.
int64_t budget_under_limit(c10::Device device, std::optional<int64_t> limit_bytes);

/// By how much the limit must rise to leave `budget_bytes` to a step that holds `live_bytes` now.
int64_t limit_shortfall(c10::Device device, std::optional<int64_t> limit_bytes, int64_t budget_bytes,
                        int64_t live_bytes);

/// What the machine and every control group of this process can still give, page cache counted as free. `root` stands
/// for "/".
int64_t available_host_bytes(const std::filesystem::path& root = "/");

}  // namespace slimgrad::detail
