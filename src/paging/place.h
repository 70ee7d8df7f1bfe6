// Where a scope, or a `Paged`, sends tensors, and what has happened there.
#pragma once

#include <atomic>
#include <optional>

#include "paging/folder.h"

namespace slimgrad::detail {

/// The pagers refer to it weakly, and stop moving its tensors when it is gone. Any thread may call it.
class Place {
 public:
  /// `first` is "cpu" or a folder. With none, only tensors that have a home already are paged.
  Place(const std::optional<std::string>& first, const std::optional<std::string>& spill_folder);

  /// Whether an accelerator's tensors go to pinned host memory first.
  [[nodiscard]] bool has_host() const { return has_host_; }
  /// How much more of that its bound allows.
  [[nodiscard]] int64_t free_host_bytes();
  /// Null if there is none.
  [[nodiscard]] Folder* folder() const { return folder_.get(); }

  /// A tensor has had to stay in memory. Nothing may be thrown where that is found out, so the error waits.
  void note_failure(const std::string& cause);
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  /// Throws that error, once.
  void throw_if_failed();
  /// Throws unless it can take `bytes` more, from the CPU or from an accelerator.
  void check_room(int64_t bytes, bool is_from_cpu);

  // The statistics, from the start of a step until the next one's.

  void begin_step();
  /// A tensor has changed in the folder. `counted_in` is its own, and keeps it from counting twice in a step.
  void count_written(int64_t bytes, int64_t& counted_in);
  /// So many bytes of its tensors are out of memory.
  void note_paged(int64_t bytes);
  void end_backward() { is_in_step_ = false; }
  [[nodiscard]] int64_t paged_bytes() const { return paged_bytes_; }
  [[nodiscard]] int64_t written_bytes() const { return written_bytes_; }

 private:
  bool has_host_;
  std::unique_ptr<Folder> folder_;
  std::mutex mutex_;
  std::optional<int64_t> most_host_bytes_;
  std::string failure_;
  std::atomic<bool> has_failed_ = false;
  std::atomic<bool> is_in_step_ = false;
  std::atomic<int64_t> step_;
  std::atomic<int64_t> paged_bytes_ = 0;
  std::atomic<int64_t> written_bytes_ = 0;
};

}  // namespace slimgrad::detail
