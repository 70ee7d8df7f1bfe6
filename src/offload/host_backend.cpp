// Offloading from an accelerator to host memory.
//
// Note [One copy stream]
// All copies of a device run on one stream, in order. So a pinned buffer may be lent again while a copy from it is
// still queued. Device memory has no such order. It is held until the copy's event has passed, or until the stream
// that would reuse it has been made to wait for that event. The host never waits.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <slimgrad/bytes.h>

#include <algorithm>
#include <cstdlib>
#include <unordered_map>

#include "offload/backend.h"
#include "offload/pinned_pool.h"
#include "torch/kernel_state.h"
#include "torch/placement.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

/// A device's copy stream, and the buffers that only it uses.
struct CopyLane {
  CopyLane(c10::Device device, int64_t most_bytes) : stream(side_stream(device)), pool(most_bytes) {}

  c10::Stream stream;
  PinnedPool pool;
};

class StorageOnHost final : public OffloadedStorage {
 public:
  StorageOnHost(std::shared_ptr<CopyLane> lane, std::vector<at::Tensor> buffers, const c10::Storage& storage)
      : lane_(std::move(lane)), buffers_(std::move(buffers)), copied_(storage.device_type()) {
    start_copying(storage, /*to_host=*/true);
  }

  ~StorageOnHost() override {
    try {
      StorageOnHost::cancel_fetching();
      lane_->pool.give_back(std::move(buffers_));
    } catch (...) {  // NOLINT(bugprone-empty-catch): the device is gone, as at exit
    }
  }
  StorageOnHost(const StorageOnHost&) = delete;
  StorageOnHost& operator=(const StorageOnHost&) = delete;

  bool is_sent() override { return copied_.query(); }

  bool finish_sending() override {
    cancel_fetching();
    return true;
  }

  void start_fetching(const c10::Storage& into) override { start_copying(into, /*to_host=*/false); }

  void finish_fetching() override {
    const c10::Stream stream = current_stream(on_device_.device());
    copied_.block(stream);
    if (stream != asked_on_) record_use_on(on_device_, stream);
    on_device_ = {};
  }

  void cancel_fetching() override {
    if (on_device_) copied_.block(*asked_on_);
    on_device_ = {};
  }

 private:
  void start_copying(const c10::Storage& storage, bool to_host) {
    const OwnOperatorsGuard own;
    // Even memory that was just allocated may be in use by kernels that are still queued.
    asked_on_ = current_stream(storage.device());
    order_after(*asked_on_, lane_->stream);
    const c10::StreamGuard on_lane(lane_->stream);
    at::Tensor rest = flat_view(storage, at::kByte);
    for (const at::Tensor& buffer : buffers_) {
      const int64_t bytes = std::min(buffer.numel(), rest.numel());
      const at::Tensor on_host = buffer.narrow(0, 0, bytes);
      const at::Tensor on_device = rest.narrow(0, 0, bytes);
      (to_host ? on_host : on_device).copy_(to_host ? on_device : on_host, /*non_blocking=*/true);
      rest = rest.slice(0, bytes);
    }
    copied_.record(lane_->stream);
    on_device_ = storage;
  }

  std::shared_ptr<CopyLane> lane_;
  std::vector<at::Tensor> buffers_;
  c10::Event copied_;
  c10::Storage on_device_;
  std::optional<c10::Stream> asked_on_;
};

class HostBackend final : public OffloadBackend {
 public:
  HostBackend() {
    if (std::getenv("SLIMGRAD_PINNED_MEMORY") != nullptr) most_bytes_ = most_pinned_bytes();
  }

  [[nodiscard]] bool relieves(c10::Device device) const override { return !device.is_cpu(); }
  [[nodiscard]] const std::string& name() const override { return name_; }

  std::unique_ptr<OffloadedStorage> send(const c10::Storage& storage) override {
    std::shared_ptr<CopyLane> lane = lane_of(storage.device());
    std::vector<at::Tensor> buffers = lane->pool.take(bytes_of(storage));
    if (!buffers.empty()) return std::make_unique<StorageOnHost>(std::move(lane), std::move(buffers), storage);
    note_failure("the pool of " + format_bytes(*most_bytes_) + " is used up (SLIMGRAD_PINNED_MEMORY sets its size)",
                 bytes_of(storage));
    return nullptr;
  }

 private:
  bool has_room_for(int64_t bytes) override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::all_of(lanes_, [&](const auto& lane) { return lane.second->pool.free_bytes() >= bytes; });
  }

  std::shared_ptr<CopyLane> lane_of(c10::Device device) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<CopyLane>& lane = lanes_[device];
    // Each rank of a machine has a pool, and pinned memory can't be swapped out. Trainers start their ranks after the
    // scope has been made, so the share is worked out no sooner than this.
    if (!most_bytes_) most_bytes_ = most_pinned_bytes();
    if (!lane) lane = std::make_shared<CopyLane>(device, *most_bytes_);
    return lane;
  }

  std::string name_ = "host memory";
  std::optional<int64_t> most_bytes_;
  std::mutex mutex_;
  std::unordered_map<c10::Device, std::shared_ptr<CopyLane>> lanes_;
};

}  // namespace

std::shared_ptr<OffloadBackend> open_host_backend() {
  return std::make_shared<HostBackend>();
}

}  // namespace slimgrad::detail
