#include "memory.h"

#include <array>
#include <cstring>
#include <map>
#include <new>
#include <vector>

#include "device.h"
#include "streams.h"

namespace testdev {
namespace {

constexpr size_t kGranule = 512;

struct Block {
  std::shared_ptr<void> pages;
  size_t bytes = 0;
  bool pinned = false;
  c10::DeviceIndex device = 0;
  c10::StreamId owner = 0;
  Moment written;  // at first its allocation: kernels of its stream may still be using the memory until then
  std::vector<c10::StreamId> other_users;
};

/// A freed block that other streams may still be using.
struct Lingering {
  size_t bytes;
  c10::DeviceIndex device;
  std::vector<Moment> until;
};

struct Heap {
  std::map<const void*, Block> blocks;
  std::vector<Lingering> lingering;
  std::array<c10::CachingDeviceAllocator::DeviceStats, kDevices> stats;
  int64_t capacity = uint64_t{1} << 32U;
  int64_t unusable = 0;
  int64_t split = 0;
  int64_t races = 0;
  int64_t statistics_reads = 0;
  bool keeps_running_totals = true;
  bool keeps_statistics = true;
};

Heap& heap() {
  static auto* const instance = new Heap;  // tensors may outlive static objects
  return *instance;
}

Block* block_around(const void* address) {
  auto found = heap().blocks.upper_bound(address);
  if (found == heap().blocks.begin()) return nullptr;
  --found;
  return address < static_cast<const char*>(found->first) + found->second.bytes ? &found->second : nullptr;
}

void* add_block(size_t bytes, bool pinned) {
  void* const address = std::memset(::operator new(bytes, std::align_val_t{kGranule}), kRubbish, bytes);
  const std::shared_ptr<void> pages(address, [](void* data) { ::operator delete(data, std::align_val_t{kGranule}); });
  heap().blocks.emplace(address,
                        Block{pages, bytes, pinned, device().index(), current_stream(), now_on(current_stream())});
  return address;
}

void free_block(void* address) {
  const auto lock = lock_device();
  const Block block = std::move(heap().blocks.extract(address).mapped());
  if (block.pinned) return;  // PyTorch's host allocators wait for the copies that use a block
  heap().stats[block.device].allocated_bytes[0].decrease(block.bytes);
  if (!block.other_users.empty()) {
    heap().lingering.push_back({block.bytes, block.device});
    for (const c10::StreamId user : block.other_users) heap().lingering.back().until.push_back(now_on(user));
    return;
  }
  heap().stats[block.device].reserved_bytes[0].decrease(block.bytes);
  if (block.pages.use_count() == 1) return;
  const auto reuse = [block] { std::memset(block.pages.get(), kRubbish, block.bytes); };
  if (has_passed(now_on(block.owner))) {
    reuse();
  } else {
    enqueue(block.owner, reuse);
  }
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t requested) override {
    if (requested == 0) return {nullptr, device()};
    const auto lock = lock_device();
    const size_t bytes = (requested + kGranule - 1) / kGranule * kGranule;
    const auto fits = [&] { return static_cast<int64_t>(bytes) <= free_bytes() - heap().unusable; };
    reclaim();
    if (!fits()) emptyCache({});
    heap().stats[device().index()].num_ooms += fits() ? 0 : 1;
    TORCH_CHECK_WITH(OutOfMemoryError, fits(), "testdev out of memory. Tried to allocate ", bytes, " bytes, with ",
                     free_bytes(), " of ", heap().capacity, " free.");
    heap().stats[device().index()].allocated_bytes[0].increase(bytes);
    heap().stats[device().index()].reserved_bytes[0].increase(bytes);
    void* const address = add_block(bytes, /*pinned=*/false);
    return {address, address, free_block, device()};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data.get_deleter() != free_block) return;
    const auto lock = lock_device();
    Block& block = *block_around(data.get());
    if (stream.id() != block.owner) block.other_users.push_back(stream.id());
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const auto lock = lock_device();
    for (const Lingering& block : std::vector(heap().lingering)) {
      for (const Moment moment : block.until) synchronize(moment.stream);
    }
    reclaim();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const auto lock = lock_device();
    TORCH_CHECK(heap().keeps_statistics, "This allocator does not support getDeviceStats.");
    ++heap().statistics_reads;
    auto stats = heap().stats[index];
    stats.reserved_bytes[0].current += heap().split;
    stats.inactive_split_bytes[0].current = heap().split;
    stats.inactive_split[0].current = heap().split / static_cast<int64_t>(kGranule);
    if (!heap().keeps_running_totals) stats.allocated_bytes[0].reset_accumulated();
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    const auto lock = lock_device();
    heap().stats[index].allocated_bytes[0].reset_accumulated();
    heap().stats[index].reserved_bytes[0].reset_accumulated();
    heap().stats[index].num_ooms = 0;
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    const auto lock = lock_device();
    heap().stats[index].allocated_bytes[0].reset_peak();
    heap().stats[index].reserved_bytes[0].reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const auto lock = lock_device();
    return {std::max<int64_t>(free_bytes(index), 0), heap().capacity};
  }

  bool initialized() override { return true; }
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static int64_t free_bytes(c10::DeviceIndex index = device().index()) {
    return heap().capacity - heap().split - heap().stats[index].reserved_bytes[0].current;
  }

  static void reclaim() {
    std::erase_if(heap().lingering, [](const Lingering& block) {
      const bool is_idle = std::ranges::all_of(block.until, has_passed);
      if (is_idle) heap().stats[block.device].reserved_bytes[0].decrease(block.bytes);
      return is_idle;
    });
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    const auto lock = lock_device();
    void* const address = add_block(bytes, /*pinned=*/true);
    return {address, address, free_block, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

c10::DeviceAllocator& device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return *allocator;
}

c10::Allocator& pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return *allocator;
}

bool is_pinned(const void* address) {
  const auto lock = lock_device();
  const Block* const block = block_around(address);
  return block != nullptr && block->pinned;
}

std::shared_ptr<void> keep_mapped(const void* address) {
  const auto lock = lock_device();
  return block_around(address)->pages;
}

bool note_access(const void* address, bool writes) {
  const auto lock = lock_device();
  Block* const block = block_around(address);
  if (block == nullptr) return true;
  const bool is_ordered = comes_after(current_stream(), block->written);
  heap().races += is_ordered ? 0 : 1;
  if (writes) block->written = now_on(current_stream());
  return is_ordered;
}

int64_t set_capacity(int64_t bytes) {
  const auto lock = lock_device();
  return std::exchange(heap().capacity, bytes);
}

void set_unusable(int64_t bytes) {
  const auto lock = lock_device();
  heap().unusable = bytes;
}

void set_statistics(bool kept) {
  const auto lock = lock_device();
  heap().keeps_statistics = kept;
}

void set_split(int64_t bytes) {
  const auto lock = lock_device();
  heap().split = bytes;
}

void set_running_totals(bool kept) {
  const auto lock = lock_device();
  heap().keeps_running_totals = kept;
}

int64_t take_statistics_reads() {
  const auto lock = lock_device();
  return std::exchange(heap().statistics_reads, 0);
}

int64_t take_races() {
  const auto lock = lock_device();
  return std::exchange(heap().races, 0);
}

}  // namespace testdev
