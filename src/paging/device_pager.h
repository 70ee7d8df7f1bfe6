// Paging on an accelerator, where the limit is one on the allocator's bytes.
//
// Note [Away from the device]
// The plan is that of Note [Paging on demand], but nothing can unmap an accelerator's memory. So a tensor that goes out
// is copied to its home, and its storage is given the home's address until a kernel is about to use it. The device can
// reach pinned memory, so a kernel that we don't see is only slow. Every tensor keeps an address of its own, too, by
// which `save_pretrained` tells tied weights from others. The allocator won't call us, so room is made before each
// kernel, for its operands and for what it is expected to allocate.
#pragma once

#include <c10/core/Event.h>

#include <unordered_map>

#include "memory/accelerator_meter.h"
#include "paging/device_home.h"
#include "paging/pager.h"
#include "paging/use_order.h"
#include "torch/view.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {

class DevicePager final : public Pager, public DeviceReclaimer {
 public:
  static DevicePager& instance(c10::Device device);
  static bool exists(c10::Device device);

  bool manage(const at::Tensor& tensor, const std::shared_ptr<Place>& place) override;
  std::shared_ptr<Place> destination_of(const at::Tensor& tensor) override;
  void manage_gradient(const at::Tensor& leaf) override;
  void give_birth(const at::Tensor& result, OperandListener::Result kind, bool is_nested,
                  const std::shared_ptr<Place>& place) override;
  std::unique_ptr<OperandListener::Use> use(const Kernel& kernel) override;
  int64_t homeless_bytes(const Place& place) override;
  void report() override;
  void expect(int64_t room_bytes, int64_t coming_bytes, const std::shared_ptr<Place>& place) override;
  [[nodiscard]] bool has_homes() const override { return is_paging_; }
  [[nodiscard]] bool counts_as_free() const override { return is_paging_; }
  int64_t reclaimable_bytes() override;

 private:
  /// One storage, which it refers to weakly.
  struct Entry;
  using EntryPtr = std::shared_ptr<Entry>;
  class KernelUse;
  class Locked;

  explicit DevicePager(c10::Device device);
  void set_paging(bool is_paging);

  // These need the lock.
  EntryPtr find(const at::Tensor& tensor);
  EntryPtr add(const at::Tensor& tensor, const std::shared_ptr<Place>& place, TensorId id);
  void sweep();
  static void watch(const EntryPtr& entry);
  bool send_out(Locked& locked, const EntryPtr& entry);
  void start_fetching(const EntryPtr& entry, c10::Stream stream);
  void cancel_fetching(Entry& entry);
  void fetch(const EntryPtr& entry);
  [[nodiscard]] int64_t bytes_that_may_go() const;
  bool make_room(Locked& locked, int64_t bytes, int64_t used_before);
  void fetch_ahead(Locked& locked, int64_t expected_bytes);
  void report_to_places();

  const c10::Device device_;
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, EntryPtr> entries_;
  UseOrder order_;
  std::optional<c10::Stream> copy_stream_;
  int64_t clock_ = 0;
  int64_t ceiling_bytes_ = 0;        // for the allocator's bytes
  std::weak_ptr<Place> limited_by_;  // without it, the ceiling is what the device has
  std::shared_ptr<OperatorsWatched> watch_;
  std::atomic<bool> is_paging_ = false;
};

}  // namespace slimgrad::detail
