// From the most that a process may hold to the budget of one step.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "memory/resident.h"

namespace slimgrad::detail {

/// The part of the room under a limit that a step plans with, at least one byte.
int64_t budget_in_room(int64_t room_bytes);

/// What an accelerator has left, without what paging could give back.
int64_t free_device_bytes(c10::Device device);

/// What a step that begins now may allocate, at least one byte. Without a limit, it is what the device has left.
int64_t budget_under_limit(c10::Device device, std::optional<int64_t> limit_bytes);

/// By how much the limit must rise to leave `budget_bytes` to a step that holds `live_bytes` now.
int64_t limit_shortfall(c10::Device device, std::optional<int64_t> limit_bytes, int64_t budget_bytes,
                        int64_t live_bytes);

/// What the machine and every control group of this process can still give, page cache counted as free. `root` stands
/// for "/".
int64_t available_host_bytes(const std::filesystem::path& root = "/");

/// How many ranks of this job share the host, by what their launcher says. Where it says only how many ranks there are
/// in all, the answer errs on the high side.
int64_t ranks_on_host();

/// For ranks that were started without a launcher, and so without its variables.
void note_world_size(int64_t ranks);
bool has_other_ranks();

/// A scope's limit, through its steps and between them. Any thread may call it.
class Limit {
 public:
  /// Without `bytes`, it is what the device has left.
  explicit Limit(std::optional<int64_t> bytes) : bytes_(bytes) {}
  ~Limit();
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;

  /// "a limit of 2 GiB", for messages.
  [[nodiscard]] std::string name() const;

  /// Every step begins on the CPU, but the limit of a scope that trains on an accelerator is none on host memory.
  [[nodiscard]] bool applies_on(c10::Device device) const { return !device.is_cpu() || !is_for_accelerator_; }

  /// What the process may still allocate, after some slack. It may be negative. On the CPU, resident memory is watched
  /// from the first call on.
  int64_t measure_room(c10::Device device);
  /// The same, and it starts no watch.
  [[nodiscard]] int64_t room(c10::Device device) const;
  /// Has paging bring resident memory under the limit, and starts the watch. What came before that isn't an excess.
  void hold_from_now_on();
  /// Like `measure_room`, for a step that begins now.
  int64_t begin_step(c10::Device device);
  [[nodiscard]] int64_t room_at_step_start() const { return room_at_step_start_; }

  /// See `limit_shortfall`.
  [[nodiscard]] int64_t shortfall(c10::Device device, int64_t budget_bytes, int64_t live_bytes) const {
    return limit_shortfall(device, bytes_, budget_bytes, live_bytes);
  }
  /// By how much the process would pass the limit if it allocated `bytes` now. No slack is kept.
  [[nodiscard]] int64_t excess_with(c10::Device device, int64_t bytes) const;

  /// The most by which resident memory has been over the limit, since the last call or since a step began.
  int64_t take_excess_bytes() { return ceiling_.take_excess_bytes(); }
  /// Likewise between steps, if that has happened before both this step and the last.
  int64_t take_repeated_excess_bytes();

  /// Returns the excess between the last backward and the start of this step.
  int64_t end_backward();
  void end_step() const;

 private:
  const std::optional<int64_t> bytes_;
  ResidentCeiling ceiling_;
  std::atomic<bool> is_for_accelerator_ = false;
  std::atomic<int64_t> room_at_step_start_ = 0;
  std::atomic<int64_t> excess_before_step_ = 0;
  std::atomic<int64_t> excess_before_last_step_ = 0;
};

}  // namespace slimgrad::detail
