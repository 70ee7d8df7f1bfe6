// The host's pager around each kernel: bringing its operands in, and fetching those of the next ones ahead.
#include <algorithm>

#include "memory/cpu_allocator.h"
#include "memory/resident.h"
#include "paging/births.h"
#include "paging/host_pager.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kReadAheadBytes = 256_MiB;
// A tensor that has been requested isn't requested again until this many operands later.
constexpr int64_t kOperandsBetweenRequests = 256;

}  // namespace

class HostPager::KernelUse final : public OperandListener::Use {
 public:
  explicit KernelUse(HostPager& pager) : pager_(pager) {}
  KernelUse(const KernelUse&) = delete;
  KernelUse& operator=(const KernelUse&) = delete;

  ~KernelUse() override {
    pager_.borrowed_bytes_ -= borrowed_bytes_;
    const bool is_birth = are_births_on();
    const std::scoped_lock lock(pager_.mutex_);
    for (const Touch& touch : touches) {
      Block& block = *touch.block;
      const bool goes = --block.users == 0 && is_birth && !pager_.has_ceiling_;
      if (goes && block.home && !block.is_inherited) pager_.drop(block);
    }
  }

  void borrow(int64_t bytes) {
    try {
      borrowed_.emplace(bytes);
      pager_.borrowed_bytes_ += borrowed_bytes_ = bytes;
    } catch (...) {  // NOLINT(bugprone-empty-catch): a forward that must stop does so at its next allocation
    }
  }

  struct Touch {
    BlockPtr block;
    std::span<char> memory;
    bool is_written;
  };
  c10::SmallVector<Touch, 4> touches;

 private:
  HostPager& pager_;
  std::optional<BorrowedBytes> borrowed_;
  int64_t borrowed_bytes_ = 0;
};

std::unique_ptr<OperandListener::Use> HostPager::use(const Kernel& kernel) {
  std::unique_ptr<KernelUse> use;
  int64_t newly_used_bytes = 0;
  std::unique_lock lock(mutex_);
  for (const auto& [tensor, is_written] : kernel.operands) {
    const BlockPtr block = tensor.is_cpu() ? block_at(tensor.storage().data()) : nullptr;
    const View view(tensor);
    if (!block || block->is_inherited || view.begin_byte() + view.span_bytes() > std::ssize(block->memory)) continue;
    if (!use) use = std::make_unique<KernelUse>(*this);
    use->touches.push_back({block, block->memory.subspan(view.begin_byte(), view.span_bytes()), is_written});
    if (block->users++ == 0) newly_used_bytes += view.span_bytes();
    block->last_use = ++clock_;
    block->is_written |= is_written;
    if (kernel.goes_on && is_short_ && is_movable(*block)) move_out(*block);  // it can't be moved afterwards
    block->is_in_collective |= kernel.goes_on;
    if (!block->home) continue;
    if (const auto place = is_written ? block->place.lock() : nullptr) {
      place->count_written(std::ssize(block->memory), block->written_in);
    }
    read_ahead_of(*block);
  }
  const bool has_ceiling = has_ceiling_;
  lock.unlock();
  if (!use) return nullptr;
  const int64_t counted_bytes = std::min(newly_used_bytes, most_borrowed_bytes_ - borrowed_bytes_);
  if (has_ceiling && counted_bytes > 0) use->borrow(counted_bytes);

  for (const auto& [block, memory, is_written] : use->touches) bring_in(*block, memory, is_written);
  return use;
}

void HostPager::bring_in(Block& block, std::span<char> memory, bool is_written) {
  std::unique_lock lock(mutex_);
  if (!block.home) return;
  // A write to a huge page that is mapped for reading would break it up.
  if (is_written && !block.is_mapped_writable && block.resident_bytes > 0) drop(block);
  // Linux unmaps pages by itself when it is short of memory, and their room may have been given away since.
  if (has_ceiling_ && block.resident_bytes > kMostUnseenBytes &&
      unseen_file_bytes(resident_memory().in_files) < -kMostUnseenBytes) {
    drop(block);
    drop_unseen();
  }
  const int64_t home_bytes = block.home->bytes();
  const int64_t touched_bytes = memory.size() == block.memory.size() ? home_bytes : std::ssize(memory);
  const auto missing_bytes = [&] { return std::min(home_bytes - block.resident_bytes, touched_bytes); };
  const int64_t wanted_bytes = missing_bytes();
  if (wanted_bytes == 0) return;
  if (has_ceiling_) {
    lock.unlock();
    if (!ResidentCeiling::make_room(wanted_bytes)) return;
    lock.lock();
  }
  // The pages are counted first, or the guard thread would take them for unseen ones, and drop them as they come.
  resident_bytes_ += missing_bytes();
  block.resident_bytes += missing_bytes();
  block.is_mapped_writable |= is_written;
  lock.unlock();
  populate_pages(memory.data(), std::ssize(memory), is_written);
}

void HostPager::read_ahead_of(const Block& block) {
  if (!order_.note_use(block.id)) return;
  int64_t bytes = 0;
  order_.for_each_expected([&](TensorId id) {
    const auto found = homes_.find(id);
    if (found == homes_.end()) return true;
    Block& next = *found->second;
    if (next.resident_bytes == 0 && clock_ > std::max(next.requested_at, next.last_use) + kOperandsBetweenRequests) {
      next.requested_at = clock_;
      ReadAhead::instance().request(next.home->range());
    }
    return (bytes += next.home->bytes()) < kReadAheadBytes;
  });
}

}  // namespace slimgrad::detail
