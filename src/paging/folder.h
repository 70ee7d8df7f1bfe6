// Room on a disk for paged tensors.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "offload/scratch_file.h"

namespace slimgrad::detail {

/// What one entry of a page table's second level maps. Linux maps and dirties a file far faster in such pieces.
inline constexpr int64_t kHugePageBytes = int64_t{2} * 1024 * 1024;

/// A file without a name that many extents share, since a file for each tensor would use up the descriptors.
struct PageFile;

/// A range of a file whose blocks are reserved, so that writing to a mapping of it raises no SIGBUS.
class Extent {
 public:
  Extent(std::shared_ptr<PageFile> file, int64_t offset, int64_t bytes)
      : file_(std::move(file)), offset_(offset), bytes_(bytes) {}
  ~Extent();
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;

  [[nodiscard]] std::shared_ptr<const ScratchFile> file() const;
  [[nodiscard]] int64_t offset() const { return offset_; }

  /// Its pages stay in the kernel's cache when it is destroyed. That is for contents whose successor will overwrite
  /// them soon, which is far quicker than filling new pages.
  void keep_cached() { keeps_cached_ = true; }

 private:
  std::shared_ptr<PageFile> file_;
  int64_t offset_;
  int64_t bytes_;
  bool keeps_cached_ = false;
};

/// Any thread may call it. A file lasts as long as its extents, which may outlive this.
class Folder {
 public:
  /// Makes the folder if it is missing. Throws a ValueError if it is of no use.
  explicit Folder(const std::string& path);

  /// At least `bytes`, which begin and end at a huge page if `is_huge`. Throws std::system_error.
  std::unique_ptr<Extent> take(int64_t bytes, bool is_huge);

  /// Throws std::system_error unless `bytes` more could be taken now.
  void check_room(int64_t bytes);

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::vector<std::shared_ptr<PageFile>> usable_files();

  std::string path_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<PageFile>> files_;
};

}  // namespace slimgrad::detail
