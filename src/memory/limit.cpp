#include "memory/limit.h"

#include <slimgrad/bytes.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>

#include "memory/accelerator_meter.h"
#include "memory/cpu_allocator.h"

namespace slimgrad::detail {
namespace {

namespace fs = std::filesystem;

// Left free for what tensor bytes don't show: the allocator's slack, kernels' own buffers, the interpreter.
constexpr int64_t kRoomPerSlackByte = 10;
constexpr int64_t kHostSlackBytes = 48_MiB;

/// The number after `key` in a file of "key number" lines, or without a key, the file's only number.
std::optional<int64_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string first;
    if (!key.empty() && (!(words >> first) || first != key)) continue;
    if (int64_t number = 0; words >> number) return number;
  }
  return std::nullopt;
}

struct ControlGroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};
constexpr ControlGroupFiles kGroupsV2{"sys/fs/cgroup", "memory.max", "memory.current", "active_file", "inactive_file"};
constexpr ControlGroupFiles kGroupsV1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                                      "total_active_file", "total_inactive_file"};

// A parent's limit binds too. In a container, the group's own folder is mounted as the root.
int64_t room_in_groups(const fs::path& root, const ControlGroupFiles& files, fs::path group) {
  int64_t room = std::numeric_limits<int64_t>::max();
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group.relative_path();
    if (const auto limit = read_number(folder / files.limit)) {
      const int64_t cache = read_number(folder / "memory.stat", files.active_cache).value_or(0) +
                            read_number(folder / "memory.stat", files.inactive_cache).value_or(0);
      room = std::min(room, *limit - std::max<int64_t>(read_number(folder / files.usage).value_or(0) - cache, 0));
    }
    if (!group.has_relative_path()) return room;
  }
}

int64_t host_room(std::optional<int64_t> limit_bytes) {
  if (!limit_bytes) return available_host_bytes() - kHostSlackBytes;
  const auto resident_kib = read_number("/proc/self/status", "VmRSS:");
  TORCH_CHECK(resident_kib, "slimgrad: a limit needs /proc to see resident memory. Give a budget instead.");
  return *limit_bytes - *resident_kib * 1024 - kHostSlackBytes;
}

int64_t accelerator_room(c10::Device device, std::optional<int64_t> limit_bytes) {
  c10::DeviceAllocator& allocator = counting_allocator(device);
  const auto stats = allocator.getDeviceStats(device.index());
  const auto all_bytes = [&] {
    return static_cast<int64_t>(allocator.getMemoryInfo(device.index()).first) + stats.reserved_bytes[0].current;
  };
  return (limit_bytes ? *limit_bytes : all_bytes()) - stats.allocated_bytes[0].current;
}

int64_t room_on(c10::Device device, std::optional<int64_t> limit_bytes) {
  return device.is_cpu() ? host_room(limit_bytes) + idle_pool_bytes() : accelerator_room(device, limit_bytes);
}

}  // namespace

int64_t available_host_bytes(const fs::path& root) {
  const auto machine_kib = read_number(root / "proc/meminfo", "MemAvailable:");
  TORCH_CHECK(machine_kib, "slimgrad: limit=\"auto\" needs /proc to see the machine's memory. Give a budget instead.");
  int64_t room = *machine_kib * 1024;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // "id:controllers:path"
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (controllers.empty() || controllers.find("memory") != std::string::npos) {
      room = std::min(room, room_in_groups(root, controllers.empty() ? kGroupsV2 : kGroupsV1, line.substr(second + 1)));
    }
  }
  return room;
}

int64_t budget_under_limit(c10::Device device, std::optional<int64_t> limit_bytes) {
  const int64_t room = room_on(device, limit_bytes);
  return std::max<int64_t>(room - room / kRoomPerSlackByte, 1);
}

int64_t limit_shortfall(c10::Device device, std::optional<int64_t> limit_bytes, int64_t budget_bytes,
                        int64_t live_bytes) {
  return budget_bytes + budget_bytes / (kRoomPerSlackByte - 1) - room_on(device, limit_bytes) - live_bytes;
}

}  // namespace slimgrad::detail
