#include "memory/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <slimgrad/bytes.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <vector>

#include "memory/nested_counters.h"
#include "memory/page_pool.h"
#include "memory/reclaimer.h"
#include "memory/resident.h"
#include "torch/threads.h"

namespace slimgrad {
namespace detail {
namespace {

// Batches vary in size, so pages are given back only when several steps have done without them.
constexpr int kStepsPerTrim = 8;

// Note [Who pays]
// A block is charged to the meters of one thread, if they were running when it was allocated. That is the first of
// these to have a meter:
//  1. in backward, the thread that made the running node;
//  2. the allocating thread;
//  3. in backward, the thread that this one last allocated for, unless it has allocated outside backward since. That
//     covers the nodes which name no such thread: those of leaves, and those that backward itself has made.
// PyTorch's helper threads can't be traced to their caller, so every meter pays for them. Any other thread is charged
// only to the meters that count other threads.
struct Charge {
  uint64_t serial = 0;
  ThreadId thread = ThreadId::kNone;
  bool is_for_all = false;
};

/// The meters that one thread has started, with one setting for other threads.
struct MeterGroup {
  ThreadId thread;
  Meter::OtherThreads other_threads;
  NestedCounters counters;

  [[nodiscard]] bool pays(const Charge& charge) const {
    if (charge.thread != ThreadId::kNone) return charge.thread == thread;
    return charge.is_for_all || other_threads == Meter::OtherThreads::kCounted;
  }
};

class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& instance() {
    static auto* const allocator = new CountingAllocator;  // never destroyed: tensors may outlive static objects
    return *allocator;
  }

  c10::DataPtr allocate(size_t size) override {
    const bool pooled = size >= PagePool::kLeastBytes && is_pooling();
    const bool is_plain = size == 0 || !(pooled || counting_.load(std::memory_order_relaxed));
    const auto bytes = static_cast<int64_t>(size);
    const Charge charge = is_plain ? Charge() : announce(bytes);
    if (ResidentCeiling::is_look_due(bytes)) {
      const int64_t reused_bytes = pooled ? std::min(bytes, idle_pool_bytes()) : 0;
      ResidentCeiling::look(bytes - reused_bytes, reused_bytes);
    }
    if (is_plain) return inner_.allocate(size);
    void* address = pooled ? with_pool([&](PagePool& pool) { return pool.allocate(size); }) : nullptr;
    c10::DataPtr memory;
    if (address != nullptr) {
      c10::profiledCPUMemoryReporter().New(address, size);
      // Paged tensors fill whatever seems free, and a block seems free until it has been touched.
      if (const Reclaimer* const reclaimer = Reclaimer::installed(); reclaimer != nullptr && reclaimer->is_short()) {
        populate_pages(address, bytes, /*for_writing=*/true);
      }
    } else {
      memory = inner_.allocate(size);
      address = memory.get();
    }

    const std::scoped_lock lock(mutex_);
    blocks_.emplace(address, Block{std::move(memory), bytes, charge});
    add(charge, bytes);
    return {address, address, &deallocate, c10::DeviceType::CPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  std::shared_ptr<MeterGroup> open(NestedCounters::Counter& counter, Meter::OtherThreads other_threads) {
    const ThreadId thread = current_thread();
    const std::scoped_lock lock(mutex_);
    auto found = std::ranges::find_if(
        groups_, [&](const auto& group) { return group->thread == thread && group->other_threads == other_threads; });
    if (found == groups_.end())
      found = groups_.insert(found, std::make_shared<MeterGroup>(MeterGroup{thread, other_threads}));
    (*found)->counters.open(counter, ++serial_);
    counting_ = true;
    return *found;
  }

  void close(const std::shared_ptr<MeterGroup>& group, NestedCounters::Counter& counter) {
    const std::scoped_lock lock(mutex_);
    group->counters.close(counter);
    if (group->counters.empty()) std::erase(groups_, group);
    counting_ = !groups_.empty();
  }

  void hand_to_reclaimer(void* address) {
    const std::scoped_lock lock(mutex_);
    Block& block = blocks_[address];
    if (!std::exchange(block.is_reclaimable, true)) add(block.charge, -block.bytes);
  }

  void borrow(void* key, int64_t bytes) {
    const Charge charge = announce(bytes);
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(key, Block{{}, bytes, charge});
    add(charge, bytes);
  }

  void give_back(void* key) {
    const std::scoped_lock lock(mutex_);
    const auto found = blocks_.find(key);
    add(found->second.charge, -found->second.bytes);
    blocks_.erase(found);
  }

  std::mutex& mutex() { return mutex_; }

  template <typename Use>
  std::invoke_result_t<Use, PagePool&> with_pool(const Use& use) {
    const std::scoped_lock lock(mutex_);
    return use(pool_);
  }

  /// Someone else's allocator may have reasons of its own, so the pool only ever stands in for PyTorch's.
  bool lease() {
    const char* const setting = std::getenv("SLIMGRAD_PAGE_POOL");
    if (&inner_ != c10::GetDefaultCPUAllocator() || (setting != nullptr && std::string_view(setting) == "0"))
      return false;
    ++leases_;
    return true;
  }

  void end_lease() {
    if (--leases_ == 0) with_pool([](PagePool& pool) { pool.trim(0); });
  }

  void cap_pool(size_t idle_bytes) {
    const std::scoped_lock lock(mutex_);
    pool_.trim(most_idle_bytes_ = idle_bytes);
  }

  void note_step() {
    const std::scoped_lock lock(mutex_);
    is_forked_worker_ = false;
    most_idle_bytes_ = std::numeric_limits<size_t>::max();
    if (++steps_since_trim_ < kStepsPerTrim * leases_) return;
    steps_since_trim_ = 0;
    pool_.trim_unused();
  }

 private:
  struct Block {
    c10::DataPtr memory;  // null for the pool's
    int64_t bytes = 0;
    Charge charge;
    bool is_reclaimable = false;
  };

  CountingAllocator() : inner_(*c10::GetCPUAllocator()) {
    c10::SetCPUAllocator(this);
    TORCH_CHECK(c10::GetCPUAllocator() == this,
                "slimgrad: another library has claimed PyTorch's CPU allocator, so memory can't be counted.");
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     // The steps belong to the parent. A DataLoader's worker allocates as if we weren't there, and
                     // gives up its copy of the idle pages, which would become real when the parent writes to them.
                     instance().is_forked_worker_ = true;
                     instance().pool_.trim(0);
                     instance().groups_.clear();
                     instance().counting_ = false;
                     instance().mutex_.unlock();
                   });
  }

  // oneDNN frees through raw_deleter(), so blocks that weren't counted come here too.
  static void deallocate(void* address) {
    CountingAllocator& self = instance();
    Block block;
    {
      const std::scoped_lock lock(self.mutex_);
      if (const auto found = self.blocks_.find(address); found != self.blocks_.end()) {
        block = std::move(found->second);
        self.blocks_.erase(found);
        if (!block.is_reclaimable) self.add(block.charge, -block.bytes);
      }
    }
    const bool has_lost_pages = block.is_reclaimable && Reclaimer::installed()->before_free(address);
    if (block.bytes == 0) return self.inner_.raw_deallocate(address);
    if (ResidentCeiling::is_look_due(block.bytes)) ResidentCeiling::look(0);
    if (block.memory) return;
    c10::profiledCPUMemoryReporter().Delete(address);
    self.with_pool([&](PagePool& pool) {
      has_lost_pages ? pool.discard(address, block.bytes) : pool.deallocate(address, block.bytes);
      pool.trim(self.is_pooling() ? self.most_idle_bytes_ : 0);
    });
  }

  [[nodiscard]] bool is_pooling() const { return leases_ > 0 && !is_forked_worker_; }

  [[nodiscard]] bool has_meter(ThreadId thread) const {
    return std::ranges::any_of(groups_, [&](const auto& group) { return group->thread == thread; });
  }

  /// See Note [Who pays].
  [[nodiscard]] Charge charge_for(const Caller& caller) const {
    thread_local ThreadId last_served = ThreadId::kNone;
    if (!caller.is_in_backward) last_served = ThreadId::kNone;
    if (has_meter(caller.forward_thread)) return {serial_, last_served = caller.forward_thread};
    if (has_meter(caller.thread)) return {serial_, caller.thread};
    if (has_meter(last_served)) return {serial_, last_served};
    return {.serial = serial_, .is_for_all = caller.is_helper};
  }

  /// Before an allocation, calls the listener of each meter that it would take over its threshold.
  Charge announce(int64_t bytes) {
    // Outside our lock: a thread's first call takes that of dlopen, under which a library may allocate a tensor.
    const Caller caller = current_caller();
    Charge charge;
    NestedCounters::Listeners pressed;
    {
      const std::scoped_lock lock(mutex_);
      charge = charge_for(caller);
      for (const auto& group : groups_) {
        if (group->pays(charge)) group->counters.find_pressed(bytes, pressed);
      }
    }
    for (const auto& listener : pressed) {
      if (const auto alive = listener.lock()) alive->on_pressure(bytes);
    }
    return charge;
  }

  void add(const Charge& charge, int64_t bytes) {
    for (const auto& group : groups_) {
      if (group->pays(charge)) group->counters.add(charge.serial, bytes, bytes);
    }
  }

  c10::Allocator& inner_;
  std::atomic<bool> counting_ = false;
  std::atomic<int> leases_ = 0;
  std::atomic<bool> is_forked_worker_ = false;  // from a fork until the child runs a step of its own
  std::mutex mutex_;
  PagePool pool_;
  size_t most_idle_bytes_ = std::numeric_limits<size_t>::max();
  int steps_since_trim_ = 0;
  uint64_t serial_ = 0;
  std::vector<std::shared_ptr<MeterGroup>> groups_;
  ska::flat_hash_map<void*, Block> blocks_;
};

class CpuMeter final : public Meter {
 public:
  explicit CpuMeter(OtherThreads other_threads) : group_(allocator_.open(counter_, other_threads)) {}
  ~CpuMeter() override { allocator_.close(group_, counter_); }
  CpuMeter(const CpuMeter&) = delete;
  CpuMeter& operator=(const CpuMeter&) = delete;

  int64_t live_bytes() override {
    const std::scoped_lock lock(allocator_.mutex());
    return group_->counters.live_bytes(counter_);
  }

  int64_t take_peak_bytes() override {
    const std::scoped_lock lock(allocator_.mutex());
    return group_->counters.take_peak_bytes(counter_);
  }

  void call_above(int64_t threshold_bytes, std::weak_ptr<PressureListener> listener) override {
    const std::scoped_lock lock(allocator_.mutex());
    counter_.listener = std::move(listener);
    group_->counters.set_threshold(counter_, threshold_bytes);
  }

 private:
  CountingAllocator& allocator_ = CountingAllocator::instance();
  NestedCounters::Counter counter_;
  std::shared_ptr<MeterGroup> group_;
};

}  // namespace

std::unique_ptr<Meter> start_cpu_meter(Meter::OtherThreads other_threads) {
  return std::make_unique<CpuMeter>(other_threads);
}

PagePoolLease::PagePoolLease() : active_(CountingAllocator::instance().lease()) {}

PagePoolLease::~PagePoolLease() {
  if (active_) CountingAllocator::instance().end_lease();
}

void PagePoolLease::note_step() const {
  if (active_) CountingAllocator::instance().note_step();
}

void hand_block_to_reclaimer(void* address) {
  CountingAllocator::instance().hand_to_reclaimer(address);
}

void install_cpu_allocator() {
  CountingAllocator::instance();
}

BorrowedBytes::BorrowedBytes(int64_t bytes) {
  CountingAllocator::instance().borrow(this, bytes);
}

BorrowedBytes::~BorrowedBytes() {
  CountingAllocator::instance().give_back(this);
}

int64_t idle_pool_bytes() {
  return CountingAllocator::instance().with_pool(
      [](PagePool& pool) { return static_cast<int64_t>(pool.idle_bytes()); });
}

int64_t pool_bytes() {
  return CountingAllocator::instance().with_pool(
      [](PagePool& pool) { return static_cast<int64_t>(pool.idle_bytes() + pool.lent_bytes()); });
}

void trim_pool(int64_t idle_bytes) {
  CountingAllocator::instance().with_pool([&](PagePool& pool) { pool.trim(idle_bytes); });
}

void cap_pool(int64_t idle_bytes) {
  CountingAllocator::instance().cap_pool(idle_bytes);
}

}  // namespace detail

void empty_cache() {
  detail::trim_pool(0);
}

}  // namespace slimgrad
