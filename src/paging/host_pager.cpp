#include "paging/host_pager.h"

#include <ATen/Parallel.h>
#include <pthread.h>

#include <algorithm>
#include <system_error>

#include "memory/cpu_allocator.h"
#include "memory/limit.h"
#include "memory/proc_file.h"
#include "memory/resident.h"
#include "paging/checkpoint_pages.h"
#include "torch/autograd_state.h"
#include "torch/placement.h"
#include "torch/view.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {
namespace {

// The last few operands are likely to be the next kernel's too, as in an optimiser, so they go last.
constexpr int64_t kRecentOperands = 12;
// A kernel's operands count against the step up to this share of the room. Larger ones pass through memory in parts.
constexpr double kMostBorrowedShare = 0.5;
constexpr int64_t kGrowthBetweenHeapTrims = 8_MiB;
// How fast code that we don't see can make pages resident. It sets how long the guard thread may sleep.
constexpr int64_t kFastestBytesPerMillisecond = 32_MiB;
constexpr int64_t kLongestSleepMilliseconds = 50;

// The page pool may take half of the mappings that Linux allows a process, and a home takes up to four.
bool has_mappings_left(size_t homes, Place& place) {
  static const int64_t most_homes = read_number("/proc/sys/vm/max_map_count").value_or(65530) / 9;
  if (std::cmp_less(homes, most_homes)) return true;
  place.note_failure(c10::str("more than ", most_homes, " tensors need a higher `sysctl vm.max_map_count`"));
  return false;
}

std::span<char> memory_of(const c10::Storage& storage) {
  return {static_cast<char*>(const_cast<void*>(storage.data())), storage.nbytes()};
}

}  // namespace

HostPager& HostPager::instance() {
  static auto* const pager = new HostPager;  // never destroyed: tensors may outlive static objects
  return *pager;
}

HostPager::HostPager() : has_ceiling_(ResidentCeiling::lowest_bytes().has_value()) {
  install_cpu_allocator();  // first, so that a fork takes our lock before the allocator's, as we do
  pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                 [] { instance().after_fork_in_child(); });
  installed_ = this;
}

void HostPager::after_fork_in_child() {
  for (const auto& [address, block] : blocks_) {
    if (!block->home || block->is_inherited) continue;
    block->home->make_private();
    block->is_inherited = true;
    block->resident_bytes = 0;
  }
  homes_.clear();
  home_bytes_ = resident_bytes_ = 0;
  has_ceiling_ = has_guard_thread_ = false;
  is_short_ = false;
  mutex_.unlock();
}

// Which tensors are managed.

HostPager::BlockPtr HostPager::block_at(const void* address) const {
  const auto found = blocks_.find(static_cast<const char*>(address));
  return found == blocks_.end() ? nullptr : found->second;
}

HostPager::BlockPtr HostPager::add_block(std::span<char> memory, TensorId id) {
  // A gradient that the program has put aside keeps its name, so the new one needs another.
  if (id == TensorId::kNone || homes_.contains(id)) id = new_tensor_id();
  return blocks_[memory.data()] = std::make_shared<Block>(Block{.memory = memory, .id = id, .last_use = ++clock_});
}

bool HostPager::manage(const at::Tensor& tensor, const std::shared_ptr<Place>& place) {
  const std::span<char> memory = memory_of(tensor.storage());
  {
    const std::scoped_lock lock(mutex_);
    if (const BlockPtr block = block_at(memory.data())) {
      const auto owner = block->place.lock();
      if (place->folder() != nullptr || !owner || owner->folder() == nullptr) block->place = place;
      return true;
    }
  }
  if (place->folder() == nullptr || !free_through_cpu_allocator(*storage_of(tensor))) return false;
  const std::scoped_lock lock(mutex_);
  if (block_at(memory.data())) return true;
  add_block(memory, TensorId::kNone)->place = place;
  hand_block_to_reclaimer(memory.data());
  return true;
}

std::shared_ptr<Place> HostPager::destination_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const BlockPtr block = block_at(tensor.storage().data());
  const auto place = block ? block->place.lock() : nullptr;
  return place && place->folder() != nullptr ? place : nullptr;
}

void HostPager::manage_gradient(const at::Tensor& leaf) {
  const at::Tensor& gradient = leaf.grad();
  const std::span<char> memory = memory_of(gradient.storage());
  std::unique_lock lock(mutex_);
  const BlockPtr weight = block_at(leaf.storage().data());
  const auto place = weight ? weight->place.lock() : nullptr;
  if (!place || place->folder() == nullptr || block_at(memory.data())) return;
  const TensorId id = gradient_id(weight->id);
  // Otherwise each step's gradients would push out other tensors than the last step's did, until all had a home.
  const bool goes_at_once = weight->gradient_had_home && !place->has_failed();
  lock.unlock();
  if (!free_through_cpu_allocator(*storage_of(gradient))) return;

  // Swapping is only for memory that nobody else can have a pointer to. It leaves the pool its pages.
  const auto fill = [&](const Home& home, int64_t offset) { home.write(offset, memory); };
  const bool is_alone = gradient.use_count() == 1 && gradient.storage().use_count() == 1;
  if (goes_at_once && is_alone && swap_for_home(gradient, place, id, fill, /*keeps_original=*/false)) return;
  lock.lock();
  const BlockPtr block = add_block(memory, id);
  block->place = place;
  block->is_written = true;
  hand_block_to_reclaimer(memory.data());
}

bool HostPager::before_free(void* address) {
  BlockPtr block;  // what it was copied from is freed after the lock
  const std::scoped_lock lock(mutex_);
  const auto found = blocks_.find(static_cast<const char*>(address));
  if (found == blocks_.end()) return false;
  block = std::move(found->second);
  blocks_.erase(found);
  if (!block->home) return false;
  if (!block->is_inherited) {
    resident_bytes_ -= std::exchange(block->resident_bytes, 0);
    home_bytes_ -= block->home->bytes();
    homes_.erase(block->id);
  }
  block->home = nullptr;
  return true;
}

// Giving a tensor a home.

void HostPager::give_home(Block& block, std::unique_ptr<Home> home, Place& place, bool is_filled) {
  block.home = std::move(home);
  home_bytes_ += block.home->bytes();
  if (homes_.contains(block.id)) block.id = new_tensor_id();
  homes_[block.id] = &block;
  if (is_gradient(block.id)) block.home->keep_cached();
  if (is_filled) place.count_written(std::ssize(block.memory), block.written_in);
}

void HostPager::free_own_home(void* address) {
  instance().before_free(address);
}

bool HostPager::swap_for_home(const at::Tensor& tensor, const std::shared_ptr<Place>& place, TensorId id,
                              c10::function_ref<void(const Home&, int64_t offset)> fill, bool keeps_original) {
  const c10::Storage& storage = tensor.storage();
  // Kernels choose their path by alignment, and a checkpoint's tensors have any.
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(storage.data()) % telling_alignment(at::kCPU));
  std::unique_ptr<Home> home;
  try {
    if (const std::scoped_lock lock(mutex_); !has_mappings_left(homes_.size(), *place)) return false;
    home = std::make_unique<Home>(*place->folder(), offset + bytes_of(storage));
    if (fill) fill(*home, offset);
  } catch (const std::system_error& error) {
    place->note_failure(error.code().message());
    return false;
  }
  char* const address = home->pages().data() + offset;
  c10::DataPtr original = storage.set_data_ptr({address, address, free_own_home, at::kCPU});
  {
    const std::scoped_lock lock(mutex_);
    const BlockPtr block = add_block({address, storage.nbytes()}, id);
    block->place = place;
    if (keeps_original) block->checkpoint = std::move(original);
    give_home(*block, std::move(home), *place, /*is_filled=*/static_cast<bool>(fill));
  }
  update_watch();
  return true;
}

bool HostPager::copy_checkpoint(const at::Tensor& tensor, const std::shared_ptr<Place>& place) {
  if (tensor.storage().resizable() || place->folder() == nullptr || place->has_failed()) return false;
  const std::span<char> memory = memory_of(tensor.storage());
  if (const std::scoped_lock lock(mutex_); block_at(memory.data())) return false;
  const auto mapping = checkpoint_mapping_around(memory.data());
  if (!mapping || memory.data() + memory.size() > mapping->data() + mapping->size()) return false;
  const auto fill = [&](const Home& home, int64_t offset) { copy_from_checkpoint(*mapping, memory, home, offset); };
  return swap_for_home(tensor, place, TensorId::kNone, fill, /*keeps_original=*/true);
}

void HostPager::give_birth(const at::Tensor& result, OperandListener::Result kind, bool is_nested,
                           const std::shared_ptr<Place>& place) {
  using enum OperandListener::Result;
  if (place->folder() == nullptr || place->has_failed()) return;
  if (kind == kEmpty) {
    if (free_through_cpu_allocator(*storage_of(result))) swap_for_home(result, place, TensorId::kNone, {}, false);
    return;
  }
  if (is_nested || copy_checkpoint(result, place) || kind == kViewed) return;
  if (const std::scoped_lock lock(mutex_); block_at(result.storage().data())) return;
  if (!manage(result, place)) return;
  {
    const std::scoped_lock lock(mutex_);
    if (Block& block = *block_at(result.storage().data()); is_movable(block)) move_out(block);
  }
  update_watch();
}

bool HostPager::is_movable(const Block& block) {
  if (block.home || block.is_in_collective) return false;
  const auto place = block.place.lock();
  return place && place->folder() != nullptr && !place->has_failed();
}

int64_t HostPager::move_out(Block& block) {
  const auto place = block.place.lock();
  if (!place || !has_mappings_left(homes_.size(), *place)) return 0;
  try {
    give_home(block, std::make_unique<Home>(*place->folder(), block.memory), *place, /*is_filled=*/true);
  } catch (const std::system_error& error) {
    place->note_failure(error.code().message());
    return 0;
  }
  if (is_gradient(block.id)) {
    for (const auto& [address, weight] : blocks_) weight->gradient_had_home |= gradient_id(weight->id) == block.id;
  }
  return block.home->bytes();
}

// Making room. See Note [Paging on demand].

int64_t HostPager::drop(Block& block) {
  block.home->drop();
  block.is_mapped_writable = false;
  resident_bytes_ -= block.resident_bytes;
  return std::exchange(block.resident_bytes, 0);
}

int64_t HostPager::release_oldest(int64_t bytes, bool have_homes, int64_t used_before) {
  if (bytes <= 0) return 0;
  std::vector<Block*> candidates;
  for (const auto& [address, block] : blocks_) {
    if (block->users > 0 || block->last_use >= used_before) continue;
    if (have_homes ? block->resident_bytes > 0 : is_movable(*block)) candidates.push_back(block.get());
  }
  // A frozen weight is written to the disk once, and any other in every step.
  std::ranges::sort(candidates, {},
                    [&](const Block* block) { return std::pair(!have_homes && block->is_written, block->last_use); });
  int64_t released_bytes = 0;
  for (Block* block : candidates) {
    if (released_bytes >= bytes) break;
    if (have_homes || is_movable(*block)) released_bytes += have_homes ? drop(*block) : move_out(*block);
  }
  return released_bytes;
}

bool HostPager::reclaim(int64_t bytes, int64_t reused_bytes) {
  {
    const std::scoped_lock lock(mutex_);
    // Another thread's kernel may be writing a tensor unseen, and what it wrote during the move would be lost.
    const bool may_move =
        !at::in_parallel_region() && (std::this_thread::get_id() == training_thread_ || is_in_backward());
    const auto can_move = [&](const auto& entry) { return is_movable(*entry.second); };
    if (homes_.empty() && !(may_move && std::ranges::any_of(blocks_, can_move))) return false;
    is_short_ = true;
    if (unseen_file_bytes(resident_memory().in_files) > kMostUnseenBytes) {
      const int64_t before = resident_memory().all;
      drop_unseen();
      bytes -= before - resident_memory().all;
    }
    const int64_t recent = clock_ - kRecentOperands;
    bytes -= release_oldest(bytes, /*have_homes=*/true, recent);
    if (const int64_t idle_bytes = idle_pool_bytes(); bytes > 0 && idle_bytes > reused_bytes) {
      const int64_t trimmed_bytes = std::min(bytes, idle_bytes - reused_bytes);
      trim_pool(idle_bytes - trimmed_bytes);
      bytes -= trimmed_bytes;
    }
    if (const Resident now = resident_memory(); bytes > 0) {
      const int64_t heap_bytes = now.all - now.in_files - pool_bytes();
      bytes_after_trim_ = std::min(bytes_after_trim_, heap_bytes);
      if (heap_bytes > bytes_after_trim_ + kGrowthBetweenHeapTrims) {
        trim_malloc();
        const int64_t trimmed_bytes = now.all - resident_memory().all;
        bytes_after_trim_ = heap_bytes - trimmed_bytes;
        bytes -= trimmed_bytes;
      }
    }
    if (may_move) bytes -= release_oldest(bytes, /*have_homes=*/false, recent);
    bytes -= release_oldest(bytes, /*have_homes=*/true, clock_ + 1);
    if (may_move) bytes -= release_oldest(bytes, /*have_homes=*/false, clock_ + 1);
    // What is left are the operands of the running kernels, which then pass through memory in parts.
    for (const auto& [id, block] : homes_) {
      if (bytes > kHostSlackBytes / 2 && block->resident_bytes > 0) bytes -= drop(*block);
    }
    report_to_places();
  }
  update_watch();
  return true;
}

// The kernel says only how much of all files is resident, and `mincore` tells of its cache and not of our mappings.
int64_t HostPager::unseen_file_bytes(int64_t file_bytes) {
  return file_bytes - other_file_bytes_ - resident_bytes_;
}

void HostPager::drop_unseen() {
  for (const auto& [id, block] : homes_) {
    if (block->users == 0 || block->resident_bytes < block->home->bytes()) drop(*block);
  }
  other_file_bytes_ = resident_memory().in_files - resident_bytes_;
}

Reclaimer::Bytes HostPager::reclaimable_bytes() {
  const std::scoped_lock lock(mutex_);
  Bytes bytes{.movable = -borrowed_bytes_};
  for (const auto& [address, block] : blocks_) bytes.movable += is_movable(*block) ? std::ssize(block->memory) : 0;
  if (homes_.empty()) return bytes;
  if (unseen_file_bytes(resident_memory().in_files) > kMostUnseenBytes) drop_unseen();
  bytes.in_files = std::clamp<int64_t>(resident_memory().in_files - other_file_bytes_, 0, resident_bytes_);
  return bytes;
}

// Steps and limits.

void HostPager::expect(int64_t room_bytes, int64_t /*coming_bytes*/, const std::shared_ptr<Place>& /*place*/) {
  most_borrowed_bytes_ = static_cast<int64_t>(kMostBorrowedShare * static_cast<double>(room_bytes));
  {
    const std::scoped_lock lock(mutex_);
    training_thread_ = std::this_thread::get_id();
    for (const auto& [address, block] : blocks_) block->is_in_collective = false;
  }
  update_watch();
}

int64_t HostPager::homeless_bytes(const Place& place) {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [address, block] : blocks_) {
    if (!block->home && block->place.lock().get() == &place) bytes += std::ssize(block->memory);
  }
  return bytes;
}

void HostPager::report_to_places() {
  std::map<std::shared_ptr<Place>, int64_t> out_bytes;
  for (const auto& [id, block] : homes_) {
    out_bytes[block->place.lock()] += std::max<int64_t>(std::ssize(block->memory) - block->resident_bytes, 0);
  }
  for (const auto& [place, bytes] : out_bytes) {
    if (place) place->note_paged(bytes);
  }
}

void HostPager::report() {
  const std::scoped_lock lock(mutex_);
  report_to_places();
}

void HostPager::after_ceiling_change() {
  const bool has_ceiling = ResidentCeiling::lowest_bytes().has_value();
  {
    const std::scoped_lock lock(mutex_);
    has_ceiling_ = has_ceiling;
    if (!has_ceiling) is_short_ = false;
  }
  update_watch();
}

void HostPager::update_watch() {
  std::unique_lock lock(mutex_);
  const bool is_paging = has_ceiling_ && !homes_.empty();
  if (is_paging && !std::exchange(has_guard_thread_, true)) std::thread([this] { guard_ceiling(); }).detach();
  // The first tensor to move mustn't be one that a collective is writing.
  const bool is_needed = is_paging || (has_ceiling_ && has_other_ranks() && !blocks_.empty());
  if (is_needed == (watch_ != nullptr)) return;
  lock.unlock();  // PyTorch has locks of its own for observers and kernels
  auto watch = is_needed ? watch_operators() : nullptr;
  lock.lock();
  watch_.swap(watch);
  lock.unlock();
}

// Code that we don't see, such as `torch.save`, makes pages resident and tells nobody. So a thread looks.
void HostPager::guard_ceiling() {
  for (int64_t milliseconds = 1;; std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds))) {
    const int64_t ceiling_bytes = ResidentCeiling::lowest_bytes().value_or(0);
    const std::scoped_lock lock(mutex_);
    has_guard_thread_ = has_ceiling_ && !homes_.empty();
    if (!has_guard_thread_) return;
    const Resident now = resident_memory();
    const int64_t spare_bytes = ceiling_bytes - now.all;
    const bool may_pass = home_bytes_ - resident_bytes_ > spare_bytes - kHostSlackBytes;
    const bool is_growing = may_pass && unseen_file_bytes(now.in_files) > kMostUnseenBytes;
    if (is_growing) drop_unseen();
    milliseconds = may_pass
                       ? std::clamp<int64_t>(spare_bytes / kFastestBytesPerMillisecond, 1, kLongestSleepMilliseconds)
                       : kLongestSleepMilliseconds;
  }
}

}  // namespace slimgrad::detail
