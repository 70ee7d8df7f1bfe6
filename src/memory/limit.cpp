#include "memory/limit.h"

#include <slimgrad/bytes.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "memory/accelerator_meter.h"
#include "memory/cpu_allocator.h"
#include "memory/proc_file.h"
#include "memory/reclaimer.h"
#include "torch/interpreter.h"
#include "torch/placement.h"

namespace slimgrad::detail {
namespace {

namespace fs = std::filesystem;

// Left free for what tensor bytes don't show: the allocator's slack, kernels' own buffers, the interpreter.
constexpr double kSlackShare = 0.1;
constexpr int64_t kNoBound = std::numeric_limits<int64_t>::max();

std::atomic<int64_t> noted_world_size = 1;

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

// A parent's limit binds too. In a container, the group's own folder is mounted as the root, and only version 1's
// `hierarchical_memory_limit` tells of the parents. Above version 2's `memory.high`, the kernel throttles the group.
int64_t room_in_groups(const fs::path& root, const ControlGroupFiles& files, fs::path group) {
  int64_t room = kNoBound;
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group.relative_path();
    const int64_t limit = std::min(
        {read_number(folder / files.limit).value_or(kNoBound), read_number(folder / "memory.high").value_or(kNoBound),
         read_number(folder / "memory.stat", "hierarchical_memory_limit").value_or(kNoBound)});
    if (limit != kNoBound) {
      const int64_t cache = read_number(folder / "memory.stat", files.active_cache).value_or(0) +
                            read_number(folder / "memory.stat", files.inactive_cache).value_or(0);
      room = std::min(room, limit - std::max<int64_t>(read_number(folder / files.usage).value_or(0) - cache, 0));
    }
    if (!group.has_relative_path()) return room;
  }
}

/// What `ulimit -v`, `-d` and `-m` leave. Linux doesn't enforce the last, but batch systems state their limit in it.
int64_t room_under_ulimits() {
  int64_t room = kNoBound;
  for (const auto& [resource, usage] :
       {std::pair(RLIMIT_AS, "VmSize:"), std::pair(RLIMIT_DATA, "VmData:"), std::pair(RLIMIT_RSS, "VmRSS:")}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= static_cast<rlim_t>(kNoBound)) continue;
    const int64_t used_bytes = read_number("/proc/self/status", usage).value_or(0) * 1_KiB;
    room = std::min(room, static_cast<int64_t>(limit.rlim_cur) - used_bytes);
  }
  return room;
}

/// The number that the first of these variables to have one starts with, or 0.
int64_t count_in_environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* const value = std::getenv(name);
    if (const int64_t count = value != nullptr ? std::strtol(value, nullptr, 10) : 0; count > 0) return count;
  }
  return 0;
}

Reclaimer::Bytes reclaimable_bytes() {
  Reclaimer* const reclaimer = Reclaimer::installed();
  return reclaimer != nullptr ? reclaimer->reclaimable_bytes() : Reclaimer::Bytes();
}

// The system counts the pages of a file as available, even while they are mapped.
int64_t host_room(std::optional<int64_t> limit_bytes) {
  const Reclaimer::Bytes reclaimable = reclaimable_bytes();
  const int64_t free_bytes = limit_bytes ? *limit_bytes - resident_bytes() + reclaimable.in_files
                                         : std::min(available_host_bytes() / ranks_on_host(), room_under_ulimits());
  return free_bytes + reclaimable.movable - kHostSlackBytes;
}

int64_t accelerator_room(c10::Device device, std::optional<int64_t> limit_bytes) {
  c10::DeviceAllocator& allocator = counting_allocator(device);
  const auto stats = allocator.getDeviceStats(device.index());
  const int64_t allocated_bytes = stats.allocated_bytes[0].current;
  if (limit_bytes) return *limit_bytes - allocated_bytes;
  const auto [free_bytes, total_bytes] = allocator.getMemoryInfo(device.index());
  const Interpreter* const python = Interpreter::installed();
  const double allowed_share = python != nullptr ? python->allowed_share_of(device) : 1;
  const int64_t usable_bytes = std::min(static_cast<int64_t>(free_bytes) + stats.reserved_bytes[0].current,
                                        static_cast<int64_t>(allowed_share * static_cast<double>(total_bytes)));
  // The free part of a cached block that is partly in use can't be given back. The allocator uses it again for a tensor
  // that fits, so only what small parts could add up to is left out.
  constexpr int64_t kSmallPartBytes = 32_MiB;
  return usable_bytes - allocated_bytes -
         std::min(stats.inactive_split_bytes[0].current, stats.inactive_split[0].current * kSmallPartBytes);
}

int64_t room_on(c10::Device device, std::optional<int64_t> limit_bytes) {
  return device.is_cpu() ? host_room(limit_bytes) + idle_pool_bytes()
                         : accelerator_room(device, limit_bytes) + reclaimable_bytes_on(device);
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

int64_t ranks_on_host() {
  // torchrun, DeepSpeed and Accelerate; Open MPI; MPICH and Intel MPI; MVAPICH.
  const int64_t stated = count_in_environment(
      {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"});
  if (stated > 0) return stated;
  // Lightning says only how many ranks there are in all, and Slurm's one task may start several ranks.
  const int64_t hosts = std::max<int64_t>(count_in_environment({"SLURM_STEP_NUM_NODES", "SLURM_NNODES", "NNODES"}), 1);
  int64_t ranks = (std::max<int64_t>(count_in_environment({"WORLD_SIZE"}), noted_world_size) + hosts - 1) / hosts;
  if (ranks > 1 && count_accelerators() > 1) ranks = std::min<int64_t>(ranks, count_accelerators());
  return std::max(ranks, count_in_environment({"SLURM_STEP_TASKS_PER_NODE"}));
}

void note_world_size(int64_t ranks) {
  noted_world_size = std::max<int64_t>(ranks, 1);
}

bool has_other_ranks() {
  return noted_world_size > 1;
}

int64_t free_device_bytes(c10::Device device) {
  return accelerator_room(device, std::nullopt);
}

int64_t budget_in_room(int64_t room_bytes) {
  return std::max<int64_t>(room_bytes - static_cast<int64_t>(kSlackShare * static_cast<double>(room_bytes)), 1);
}

int64_t budget_under_limit(c10::Device device, std::optional<int64_t> limit_bytes) {
  return budget_in_room(room_on(device, limit_bytes));
}

int64_t limit_shortfall(c10::Device device, std::optional<int64_t> limit_bytes, int64_t budget_bytes,
                        int64_t live_bytes) {
  const auto room_bytes = static_cast<int64_t>(static_cast<double>(budget_bytes) / (1 - kSlackShare));
  return room_bytes - room_on(device, limit_bytes) - live_bytes;
}

Limit::~Limit() {
  if (room_at_step_start_ != 0) cap_pool(kNoBound);
}

std::string Limit::name() const {
  return bytes_ ? "a limit of " + format_bytes(*bytes_) : "the automatic limit";
}

int64_t Limit::measure_room(c10::Device device) {
  const int64_t room_bytes = room_on(device, bytes_);
  if (!device.is_cpu()) {
    is_for_accelerator_ = true;
    ceiling_.lift();
    excess_before_step_ = 0;
  } else if (applies_on(device)) {
    const Reclaimer::Bytes reclaimable = bytes_ ? Reclaimer::Bytes() : reclaimable_bytes();
    const int64_t free_bytes = room_bytes - idle_pool_bytes() - reclaimable.in_files - reclaimable.movable;
    ceiling_.set(bytes_ ? *bytes_ : resident_bytes() + free_bytes + kHostSlackBytes);
    cap_pool(kNoBound);
  }
  return room_bytes;
}

int64_t Limit::room(c10::Device device) const {
  return room_on(device, bytes_);
}

void Limit::hold_from_now_on() {
  const bool is_new = !ceiling_.is_set();
  measure_room(at::kCPU);
  ResidentCeiling::look(0);
  if (is_new) take_excess_bytes();
}

int64_t Limit::begin_step(c10::Device device) {
  if (applies_on(at::kCPU)) excess_before_step_ = std::max<int64_t>(excess_before_step_, take_excess_bytes());
  return room_at_step_start_ = measure_room(device);
}

int64_t Limit::excess_with(c10::Device device, int64_t bytes) const {
  if (device.is_cpu() == is_for_accelerator_) return 0;
  return std::max<int64_t>(bytes - room_on(device, bytes_) - (device.is_cpu() ? kHostSlackBytes : 0), 0);
}

int64_t Limit::take_repeated_excess_bytes() {
  if (excess_before_step_ == 0 || excess_before_last_step_ == 0) return 0;
  return std::max(excess_before_step_.exchange(0), excess_before_last_step_.exchange(0));
}

int64_t Limit::end_backward() {
  end_step();
  return excess_before_last_step_ = excess_before_step_.exchange(0);
}

// Nothing tells us when NumPy or Python allocates, so between steps the pool keeps no more than the slack.
void Limit::end_step() const {
  const int64_t room_bytes = room_at_step_start_;
  if (applies_on(at::kCPU)) cap_pool(std::max<int64_t>(room_bytes - budget_in_room(room_bytes), 0));
}

}  // namespace slimgrad::detail
