// A place off the device where the bytes of a storage can wait.
#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

namespace slimgrad::detail {

/// The copy of one storage. It makes one transfer at a time, which runs beside the caller, and holds the storage that
/// is being read or written until that is over. One thread at a time may call it.
class OffloadedStorage {
 public:
  virtual ~OffloadedStorage() = default;

  /// Whether `finish_sending` would return at once.
  [[nodiscard]] virtual bool is_sent() = 0;
  /// Releases the original, after waiting for the copy or making its stream wait. False if the copy failed: this object
  /// is then of no use.
  [[nodiscard]] virtual bool finish_sending() = 0;

  /// Once it is sent, any number of times. `into` has the original's size and device.
  virtual void start_fetching(const c10::Storage& into) = 0;
  /// Afterwards, kernels on the current stream see the bytes. It throws if they aren't the ones that were sent.
  virtual void finish_fetching() = 0;
  virtual void cancel_fetching() = 0;
};

/// Shared by a scope and the graphs of its steps. Any thread may call it.
class OffloadBackend {
 public:
  /// `target` is "cpu" or a folder, which is made if it is missing.
  static std::shared_ptr<OffloadBackend> open(const std::string& target);
  virtual ~OffloadBackend() = default;

  /// Whether moving a tensor here frees memory on `device`.
  [[nodiscard]] virtual bool relieves(c10::Device device) const = 0;

  /// Starts to copy what the current stream leaves in `storage`, which nobody may write meanwhile. Null if there is no
  /// room. It allocates no tensor on the storage's device.
  virtual std::unique_ptr<OffloadedStorage> send(const c10::Storage& storage) = 0;

  /// Names the target in messages.
  [[nodiscard]] virtual const std::string& name() const = 0;

  /// The bytes that one step can plan to offload. It is unbounded until a step has run out of room.
  [[nodiscard]] int64_t capacity_bytes() const { return capacity_bytes_; }
  void lower_capacity(int64_t bytes) { capacity_bytes_ = std::min(capacity_bytes(), bytes); }

  /// Called before a step is planned. Lifts the bound on the capacity if the target clearly has more room than it had
  /// when a copy failed, as when a disk has been cleared or a folder is back.
  void recheck_capacity();

  /// Gives the one warning, if `send` has failed.
  void warn_if_full();

 protected:
  void note_failure(const std::string& cause, int64_t bytes);

  /// Whether `bytes` could be stored now.
  virtual bool has_room_for(int64_t bytes) = 0;

 private:
  std::atomic<int64_t> capacity_bytes_ = std::numeric_limits<int64_t>::max();
  std::mutex failure_mutex_;
  std::string failure_;
  int64_t failed_bytes_ = 0;  // the size of the last copy that failed, or zero once there is room again
  int64_t steps_until_recheck_ = 0;
  int64_t backoff_steps_ = 0;
  bool has_warned_ = false;
};

std::shared_ptr<OffloadBackend> open_host_backend();
std::shared_ptr<OffloadBackend> open_folder_backend(const std::string& folder);

}  // namespace slimgrad::detail
