// Paging on the CPU, where the limit is one on resident memory.
//
// Note [Paging on demand]
// A limit counts every managed tensor as free memory, so a step plans its activations with the whole room. An operand
// counts against the step only while its kernel runs, like a workspace, which is how the plan comes to see weights.
// Nothing moves until resident memory nears the limit. Then the allocator asks for room, and gets it from, in order:
// the pages of homes that haven't been used lately, the pool's idle pages, and ordinary tensors, which get a home at
// the address that they have (see Note [Always valid]). Until the first home exists, operators aren't even observed.
#pragma once

#include <slimgrad/bytes.h>

#include <atomic>
#include <map>
#include <thread>
#include <unordered_map>

#include "memory/reclaimer.h"
#include "paging/pager.h"
#include "paging/read_ahead.h"
#include "paging/use_order.h"

namespace slimgrad::detail {

/// It knows memory by address and holds no tensor, since counting a reference can take Python's lock.
class HostPager final : public Pager, public Reclaimer {
 public:
  static HostPager& instance();

  bool manage(const at::Tensor& tensor, const std::shared_ptr<Place>& place) override;
  std::shared_ptr<Place> destination_of(const at::Tensor& tensor) override;
  void manage_gradient(const at::Tensor& leaf) override;
  void give_birth(const at::Tensor& result, OperandListener::Result kind, bool is_nested,
                  const std::shared_ptr<Place>& place) override;
  std::unique_ptr<OperandListener::Use> use(const Kernel& kernel) override;
  int64_t homeless_bytes(const Place& place) override;
  void report() override;
  [[nodiscard]] bool has_homes() const override { return home_bytes_ > 0; }
  [[nodiscard]] bool counts_as_free() const override { return true; }
  void expect(int64_t room_bytes, int64_t coming_bytes, const std::shared_ptr<Place>& place) override;

  /// Gives a home to a tensor that lies in a checkpoint's mapping. Returns false for any other.
  bool copy_checkpoint(const at::Tensor& tensor, const std::shared_ptr<Place>& place);

  Bytes reclaimable_bytes() override;
  bool reclaim(int64_t bytes, int64_t reused_bytes) override;
  [[nodiscard]] bool is_short() const override { return is_short_; }
  bool before_free(void* address) override;
  void after_ceiling_change() override;

 private:
  /// The memory of one storage.
  struct Block {
    std::span<char> memory;
    TensorId id = TensorId::kNone;
    std::weak_ptr<Place> place;
    std::unique_ptr<Home> home;
    c10::DataPtr checkpoint;     // what it was copied from, to which someone may still have a pointer
    int64_t resident_bytes = 0;  // of the home, as far as kernels have been seen to touch it
    int64_t last_use = 0;
    int64_t written_in = 0;
    int64_t requested_at = 0;
    int users = 0;
    bool is_mapped_writable = false;
    bool is_written = false;
    bool is_in_collective = false;  // another thread may be writing it
    bool is_inherited = false;      // by a forked child, whose home is private
    bool gradient_had_home = false;
  };
  using BlockPtr = std::shared_ptr<Block>;
  class KernelUse;

  /// How far the resident pages of files may be from what has been counted.
  static constexpr int64_t kMostUnseenBytes = 8_MiB;

  HostPager();
  static void free_own_home(void* address);
  void after_fork_in_child();

  // These take the lock.
  bool swap_for_home(const at::Tensor& tensor, const std::shared_ptr<Place>& place, TensorId id,
                     c10::function_ref<void(const Home&, int64_t offset)> fill, bool keeps_original);
  void bring_in(Block& block, std::span<char> memory, bool is_written);
  void update_watch();
  void guard_ceiling();

  // These need it.
  [[nodiscard]] BlockPtr block_at(const void* address) const;
  BlockPtr add_block(std::span<char> memory, TensorId id);
  void give_home(Block& block, std::unique_ptr<Home> home, Place& place, bool is_filled);
  [[nodiscard]] static bool is_movable(const Block& block);
  int64_t move_out(Block& block);
  int64_t drop(Block& block);
  int64_t release_oldest(int64_t bytes, bool have_homes, int64_t used_before);
  int64_t unseen_file_bytes(int64_t file_bytes);
  void drop_unseen();
  void read_ahead_of(const Block& block);
  void report_to_places();

  std::mutex mutex_;
  std::map<const char*, BlockPtr> blocks_;
  std::unordered_map<TensorId, Block*> homes_;
  UseOrder order_;
  int64_t clock_ = 0;
  int64_t resident_bytes_ = 0;
  int64_t other_file_bytes_ = 0;  // resident pages of libraries and of the program's own files
  int64_t bytes_after_trim_ = 0;
  std::thread::id training_thread_;
  std::shared_ptr<OperatorsWatched> watch_;
  bool has_ceiling_ = false;
  bool has_guard_thread_ = false;

  std::atomic<int64_t> home_bytes_ = 0;
  std::atomic<int64_t> borrowed_bytes_ = 0;
  std::atomic<int64_t> most_borrowed_bytes_ = 0;
  std::atomic<bool> is_short_ = false;
};

}  // namespace slimgrad::detail
