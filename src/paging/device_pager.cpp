#include "paging/device_pager.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "memory/limit.h"
#include "paging/read_ahead.h"
#include "rules/allocation_estimate.h"
#include "torch/kernel_state.h"
#include "torch/placement.h"

namespace slimgrad::detail {
namespace {

// The last few operands are likely to be the next kernel's too, so nothing is fetched ahead in their place.
constexpr int64_t kRecentDeviceOperands = 8;
constexpr int kMostFetchedAhead = 2;
// Up to this share of the room, what is managed simply stays, and no operator is observed.
constexpr double kUnpagedShare = 0.25;
// Left free for the workspaces that no estimate shows.
constexpr double kUnestimatedShare = 0.05;
constexpr size_t kMostEstimates = 16384;

struct DevicePagers {
  std::mutex mutex;
  std::unordered_map<c10::Device, DevicePager*> all;
};

DevicePagers& device_pagers() {
  static auto* const pagers = new DevicePagers;  // never destroyed: tensors may outlive static objects
  return *pagers;
}

int64_t allocated_bytes_on(c10::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0].current;
}

int64_t expected_bytes_of(const Kernel& kernel) {
  thread_local std::unordered_map<size_t, int64_t> estimates;
  if (estimates.size() >= kMostEstimates) estimates.clear();
  const size_t call = hash_of_call(&kernel.name, kernel.arguments);
  if (const auto found = estimates.find(call); found != estimates.end()) return found->second;
  const auto op = c10::Dispatcher::singleton().findSchema(kernel.name);
  return estimates[call] = op ? estimate_allocation(*op, kernel.arguments, kernel.accelerator->type()) : 0;
}

at::Tensor bytes_in(c10::DataPtr memory, int64_t bytes) {
  return flat_view({c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(memory)}, at::kByte);
}

}  // namespace

struct DevicePager::Entry final : WriteListener {
  Entry(const c10::Storage& of, c10::Stream stream)
      : storage(of.getWeakStorageImpl()), address(of.data()), bytes(bytes_of(of)), stream(stream) {}

  // Many kernels take a mutable pointer just to read.
  void before_write(const c10::Storage& /*storage*/) override {
    is_watched = false;
    if (readers == 0) has_changed = true;
  }

  /// Whether the storage has died, or has been given other memory.
  [[nodiscard]] bool is_stale() const {
    return storage.expired() || storage_of(storage)->data() != address ||
           std::cmp_not_equal(storage_of(storage)->nbytes(), bytes);
  }

  [[nodiscard]] bool may_go() const {
    if (is_out || users > 0 || is_in_collective || is_stale()) return false;
    const auto owner = place.lock();
    return home || (owner && (owner->has_host() || owner->folder() != nullptr) && !owner->has_failed());
  }

  WeakStorage storage;
  const void* address;
  const int64_t bytes;
  TensorId id = TensorId::kNone;
  std::weak_ptr<Place> place;
  std::unique_ptr<DeviceHome> home;
  c10::Stream stream;   // that used it last
  at::Tensor arriving;  // while it is out: the device's memory that it is being copied to
  std::optional<c10::Event> arrived;
  int64_t last_use = 0;
  int64_t written_in = 0;
  int users = 0;
  bool is_out = false;
  bool is_in_collective = false;
  std::atomic<int> readers = 0;
  std::atomic<bool> is_watched = false;
  /// Since the device's copy and the home were the same.
  std::atomic<bool> has_changed = true;
};

/// Holds the pager's lock, and hides the operators that run meanwhile.
class DevicePager::Locked {
 public:
  explicit Locked(DevicePager& pager) : lock_(pager.mutex_) {}

  /// Keeps the storage alive, unless it is stale. Counting a reference can take Python's lock, so ours is given up for
  /// a moment.
  bool hold(const Entry& entry) {
    lock_.unlock();
    held_.push_back(entry.storage.lock());
    lock_.lock();
    return held_.back() && !entry.is_stale();
  }

 private:
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> held_;  // released after the lock
  std::unique_lock<std::mutex> lock_;
  OwnOperatorsGuard own_;
  at::DisableRecordFunctionGuard unobserved_;
};

DevicePager& DevicePager::instance(c10::Device device) {
  const std::scoped_lock lock(device_pagers().mutex);
  DevicePager*& pager = device_pagers().all[device];
  if (pager == nullptr) pager = new DevicePager(device);
  return *pager;
}

bool DevicePager::exists(c10::Device device) {
  const std::scoped_lock lock(device_pagers().mutex);
  return device_pagers().all.contains(device);
}

DevicePager::DevicePager(c10::Device device) : device_(device) {
  leave_out_of_meters(device, *this);
}

// Which tensors are managed.

DevicePager::EntryPtr DevicePager::find(const at::Tensor& tensor) {
  const auto found = entries_.find(storage_of(tensor));
  return found == entries_.end() || found->second->is_stale() ? nullptr : found->second;
}

DevicePager::EntryPtr DevicePager::add(const at::Tensor& tensor, const std::shared_ptr<Place>& place, TensorId id) {
  if (!tensor.storage().resizable() || (!place->has_host() && place->folder() == nullptr)) return nullptr;
  sweep();
  auto entry = std::make_shared<Entry>(tensor.storage(), current_stream(device_));
  entry->id = id;
  entry->place = place;
  entry->last_use = ++clock_;
  return entries_[storage_of(tensor)] = entry;
}

void DevicePager::sweep() {
  std::erase_if(entries_, [&](const auto& item) {
    const EntryPtr& entry = item.second;
    if (!entry->is_stale()) return false;
    cancel_fetching(*entry);
    forget_relocations(*storage_of(entry->storage));
    unwatch_writes(*storage_of(entry->storage), entry);
    return true;
  });
}

bool DevicePager::manage(const at::Tensor& tensor, const std::shared_ptr<Place>& place) {
  const Locked locked(*this);
  const EntryPtr entry = find(tensor);
  if (!entry) return add(tensor, place, new_tensor_id()) != nullptr;
  if (place->has_host() || place->folder() != nullptr || entry->place.expired()) entry->place = place;
  return true;
}

std::shared_ptr<Place> DevicePager::destination_of(const at::Tensor& tensor) {
  const Locked locked(*this);
  const EntryPtr entry = find(tensor);
  return entry ? entry->place.lock() : nullptr;
}

void DevicePager::manage_gradient(const at::Tensor& leaf) {
  const Locked locked(*this);
  const EntryPtr weight = find(leaf);
  const auto place = weight ? weight->place.lock() : nullptr;
  if (place && !find(leaf.grad())) add(leaf.grad(), place, gradient_id(weight->id));
}

void DevicePager::give_birth(const at::Tensor& result, OperandListener::Result kind, bool is_nested,
                             const std::shared_ptr<Place>& place) {
  if (is_nested || kind == OperandListener::Result::kViewed || is_capturing(device_)) return;
  {
    Locked locked(*this);
    const EntryPtr entry = find(result) ? nullptr : add(result, place, new_tensor_id());
    if (!entry) return;
    send_out(locked, entry);
  }
  set_paging(true);
}

// Going out and coming back. See Note [Away from the device].

void DevicePager::watch(const EntryPtr& entry) {
  if (entry->has_changed || entry->is_watched.exchange(true)) return;
  if (!watch_writes(*storage_of(entry->storage), entry)) entry->has_changed = true;
}

bool DevicePager::send_out(Locked& locked, const EntryPtr& entry) {
  if (!locked.hold(*entry) || !entry->may_go()) return false;
  c10::StorageImpl& storage = *storage_of(entry->storage);
  if (!can_relocate(storage)) return false;
  const auto place = entry->place.lock();
  if (!entry->home && place) entry->home = DeviceHome::make(*place, entry->bytes);
  if (!entry->home) return false;

  const c10::Stream stream = current_stream(device_);
  order_after(std::exchange(entry->stream, stream), stream);
  if (entry->has_changed.exchange(false)) {
    entry->home->copy_from(bytes_in({const_cast<void*>(entry->address), device_}, entry->bytes));
    if (place && entry->home->in_file() != nullptr) place->count_written(entry->bytes, entry->written_in);
  }
  void* const address = entry->home->address();
  const at::Tensor old =
      bytes_in(relocate(storage, {address, address, c10::detail::deleteNothing, device_}), entry->bytes);
  record_use_on(old.storage(), stream);
  entry->address = address;
  entry->is_out = true;
  return true;
}

void DevicePager::start_fetching(const EntryPtr& entry, c10::Stream stream) {
  at::Tensor memory = flat_view(allocate_storage(entry->bytes, device_), at::kByte);
  // Even memory that was just allocated may be in use by kernels that are still queued.
  order_after(current_stream(device_), stream);
  order_after(entry->stream, stream);
  const c10::StreamGuard on_stream(stream);
  entry->home->copy_to(memory);
  entry->arrived.emplace(device_.type()).record(stream);
  entry->arriving = std::move(memory);
  entry->has_changed = false;
  watch(entry);
}

void DevicePager::cancel_fetching(Entry& entry) {
  if (entry.arrived) entry.arrived->block(current_stream(device_));
  entry.arrived.reset();
  entry.arriving.reset();
}

void DevicePager::fetch(const EntryPtr& entry) {
  if (entry->has_changed) cancel_fetching(*entry);
  if (!entry->arrived) start_fetching(entry, current_stream(device_));
  c10::DataPtr memory = entry->arriving.storage().set_data_ptr({nullptr, device_});
  cancel_fetching(*entry);
  entry->address = memory.get();
  relocate(*storage_of(entry->storage), std::move(memory));
  entry->is_out = false;
}

bool DevicePager::make_room(Locked& locked, int64_t bytes, int64_t used_before) {
  int64_t over_bytes = allocated_bytes_on(device_) + bytes - ceiling_bytes_;
  if (over_bytes <= 0) return true;
  std::vector<EntryPtr> candidates;
  for (const auto& [storage, entry] : entries_) {
    const bool is_unused_copy = entry->arrived && entry->users == 0;
    if (entry->last_use < used_before && (entry->may_go() || is_unused_copy)) candidates.push_back(entry);
  }
  std::ranges::sort(candidates, {}, &Entry::last_use);
  for (const EntryPtr& entry : candidates) {
    if (over_bytes <= 0) break;
    if (entry->arrived) {
      cancel_fetching(*entry);
    } else if (!send_out(locked, entry)) {
      continue;
    }
    over_bytes -= entry->bytes;
  }
  report_to_places();
  return over_bytes <= 0;
}

void DevicePager::fetch_ahead(Locked& locked, int64_t expected_bytes) {
  std::vector<EntryPtr> next;
  int count = 0;
  order_.for_each_expected([&](TensorId id) {
    const auto found = std::ranges::find(entries_, id, [](const auto& item) { return item.second->id; });
    if (found != entries_.end() && found->second->is_out && !found->second->arrived) next.push_back(found->second);
    return ++count < kMostFetchedAhead;
  });
  for (const EntryPtr& entry : next) {
    if (const Home* const home = entry->home->in_file()) {
      ReadAhead::instance().request(home->range());
    } else if (make_room(locked, expected_bytes + entry->bytes, clock_ - kRecentDeviceOperands) &&
               locked.hold(*entry) && entry->is_out && !entry->arrived) {
      if (!copy_stream_) copy_stream_ = side_stream(device_);
      entry->last_use = clock_;
      start_fetching(entry, *copy_stream_);
    }
  }
}

// What kernels use.

class DevicePager::KernelUse final : public OperandListener::Use {
 public:
  explicit KernelUse(DevicePager& pager) : pager_(pager) {}
  KernelUse(const KernelUse&) = delete;
  KernelUse& operator=(const KernelUse&) = delete;

  ~KernelUse() override {
    if (touches.empty()) return;
    const bool is_birth = are_births_on();
    Locked locked(pager_);
    for (const auto& [entry, is_read] : touches) {
      entry->readers -= is_read ? 1 : 0;
      if (--entry->users > 0 || entry->is_stale()) continue;
      watch(entry);
      try {
        if (is_birth && entry->home && pager_.limited_by_.expired()) pager_.send_out(locked, entry);
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it stays on the device
      }
    }
  }

  c10::SmallVector<c10::Storage, 4> storages;
  c10::SmallVector<std::pair<EntryPtr, bool>, 4> touches;

 private:
  DevicePager& pager_;
};

std::unique_ptr<OperandListener::Use> DevicePager::use(const Kernel& kernel) {
  if (!is_paging_ || is_capturing(device_)) return nullptr;
  auto use = std::make_unique<KernelUse>(*this);
  for (const Operand& operand : kernel.operands) use->storages.push_back(operand.tensor.storage());
  const auto missing_bytes = [&] {
    int64_t bytes = 0;
    for (const auto& [entry, is_read] : use->touches) bytes += entry->is_out && !entry->arrived ? entry->bytes : 0;
    return bytes;
  };
  const int64_t expected_bytes = expected_bytes_of(kernel);
  int64_t wanted_bytes = 0;
  bool is_news = false;
  bool has_limit = false;
  bool has_homes = false;
  {
    const Locked locked(*this);
    sweep();
    has_limit = !limited_by_.expired();
    has_homes = std::ranges::any_of(entries_, [](const auto& item) { return item.second->home != nullptr; });
    for (const auto& [tensor, is_written] : kernel.operands) {
      const EntryPtr entry = find(tensor);
      if (!entry) continue;
      const bool is_read = !is_written && kernel.declares_writes;
      use->touches.emplace_back(entry, is_read);
      ++entry->users;
      entry->readers += is_read ? 1 : 0;
      entry->last_use = ++clock_;
      entry->is_in_collective |= kernel.goes_on;
      if (entry->home) is_news |= order_.note_use(entry->id);
    }
    wanted_bytes = expected_bytes + missing_bytes();
  }
  if (!has_limit && !has_homes) set_paging(false);
  if (!use->touches.empty()) ask_meters_for_room(device_, wanted_bytes);
  const int64_t free_bytes = has_limit ? 0 : budget_in_room(free_device_bytes(device_));  // it can take Python's lock

  Locked locked(*this);
  if (!has_limit) ceiling_bytes_ = allocated_bytes_on(device_) + free_bytes;
  try {
    make_room(locked, expected_bytes + missing_bytes(), clock_ + 1);
    const c10::Stream stream = current_stream(device_);
    for (const auto& [entry, is_read] : use->touches) {
      if (entry->is_out) fetch(entry);
      if (entry->home) order_after(entry->stream, stream);
      entry->stream = stream;
    }
    if (is_news) fetch_ahead(locked, expected_bytes);
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): the kernel finds its operands at home
  }
  for (const auto& [tensor, is_written] : kernel.operands) {
    if (const EntryPtr entry = is_written ? find(tensor) : nullptr) entry->has_changed = true;
  }
  return use;
}

// Steps and limits.

int64_t DevicePager::bytes_that_may_go() const {
  int64_t bytes = 0;
  for (const auto& [storage, entry] : entries_) {
    bytes += entry->may_go() || (entry->arrived && entry->users == 0) ? entry->bytes : 0;
  }
  return bytes;
}

int64_t DevicePager::reclaimable_bytes() {
  if (!is_paging_) return 0;
  const std::scoped_lock lock(mutex_);
  return bytes_that_may_go();
}

void DevicePager::set_paging(bool is_paging) {
  if (is_paging_ == is_paging) return;
  auto watch = is_paging ? watch_operators() : nullptr;  // PyTorch has locks of its own for observers and kernels
  const std::scoped_lock lock(mutex_);
  watch_.swap(watch);
  is_paging_ = is_paging;
}

void DevicePager::expect(int64_t room_bytes, int64_t coming_bytes, const std::shared_ptr<Place>& place) {
  bool is_short = false;
  {
    Locked locked(*this);
    sweep();
    const int64_t managed_bytes = bytes_that_may_go();
    const int64_t free_bytes = room_bytes - (is_paging_ ? managed_bytes : 0);
    const auto whole_room = static_cast<double>(free_bytes + managed_bytes);
    for (const auto& [storage, entry] : entries_) entry->is_in_collective = false;
    ceiling_bytes_ = allocated_bytes_on(device_) + free_bytes - static_cast<int64_t>(kUnestimatedShare * whole_room);
    limited_by_ = place;
    is_short = !entries_.empty() && static_cast<double>(managed_bytes + coming_bytes) > kUnpagedShare * whole_room;
    if (is_short) make_room(locked, 0, clock_ + 1);
  }
  if (is_short) set_paging(true);
}

int64_t DevicePager::homeless_bytes(const Place& place) {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [storage, entry] : entries_) {
    if (!entry->home && !entry->is_stale() && entry->place.lock().get() == &place) bytes += entry->bytes;
  }
  return bytes;
}

void DevicePager::report_to_places() {
  std::map<std::shared_ptr<Place>, int64_t> out_bytes;
  for (const auto& [storage, entry] : entries_) {
    if (entry->is_out && !entry->arrived && !entry->is_stale()) out_bytes[entry->place.lock()] += entry->bytes;
  }
  for (const auto& [place, bytes] : out_bytes) {
    if (place) place->note_paged(bytes);
  }
}

void DevicePager::report() {
  const std::scoped_lock lock(mutex_);
  report_to_places();
}

}  // namespace slimgrad::detail
