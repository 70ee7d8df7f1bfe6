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
  /// Lets go of the original. False if the copy failed: the parcel is then of no use.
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
  /// `place` is "cpu" or a folder, which is made if it is missing.
  static std::shared_ptr<OffloadBackend> open(const std::string& place);
  virtual ~OffloadBackend() = default;

  /// Whether moving a tensor here frees memory on `device`.
  [[nodiscard]] virtual bool relieves(c10::Device device) const = 0;

  /// Starts to copy what the current stream leaves in `storage`, which nobody may write meanwhile. Null if there is no
  /// room. It allocates no tensor on the storage's device.
  virtual std::unique_ptr<OffloadedStorage> send(const c10::Storage& storage) = 0;

  /// Names the place in messages.
  [[nodiscard]] virtual const std::string& name() const = 0;

  /// What one step can count on: no bound until a step has found one.
  [[nodiscard]] int64_t capacity_bytes() const { return capacity_bytes_; }
  void lower_capacity(int64_t bytes) { capacity_bytes_ = std::min(capacity_bytes(), bytes); }

  /// Gives the one warning, if `send` has failed.
  void warn_if_full();

 protected:
  void note_failure(const std::string& cause);

 private:
  std::atomic<int64_t> capacity_bytes_ = std::numeric_limits<int64_t>::max();
  std::mutex failure_mutex_;
  std::string failure_;
  bool has_warned_ = false;
};

std::shared_ptr<OffloadBackend> open_host_store();
std::shared_ptr<OffloadBackend> open_folder_store(const std::string& folder);

}  // namespace slimgrad::detail
