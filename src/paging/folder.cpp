#include "paging/folder.h"

#include <c10/util/Exception.h>
#include <pthread.h>
#include <slimgrad/bytes.h>

#include <algorithm>
#include <atomic>
#include <system_error>

namespace slimgrad::detail {
namespace {

// A multiple of every size of page that Linux has.
constexpr int64_t kSmallExtentBytes = 64_KiB;
// The disk gets a file's blocks back only with the whole file.
constexpr int64_t kFullPageFileBytes = 1_GiB;

int64_t forks_so_far() {
  static std::atomic<int64_t> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork([] { ++forks; }, nullptr, nullptr);
  return forks;
}

}  // namespace

struct PageFile {
  PageFile(const std::string& folder, bool is_huge) : file(folder), is_huge(is_huge) {}

  /// After a fork, another process may be reading any extent, so none is used again.
  [[nodiscard]] bool is_ours_alone() const { return forks == forks_so_far(); }

  std::optional<int64_t> take_free(int64_t bytes) {
    const std::scoped_lock lock(mutex);
    const auto found = std::ranges::find_if(free, [&](const auto& range) { return range.second >= bytes; });
    if (found == free.end()) return std::nullopt;
    const auto [offset, free_bytes] = *found;
    free.erase(found);
    if (free_bytes > bytes) free.emplace(offset + bytes, free_bytes - bytes);
    return offset;
  }

  void add_free(int64_t offset, int64_t bytes) {
    const std::scoped_lock lock(mutex);
    if (const auto next = free.extract(offset + bytes)) bytes += next.mapped();
    const auto after = free.lower_bound(offset);
    if (after != free.begin() && std::prev(after)->first + std::prev(after)->second == offset) {
      std::prev(after)->second += bytes;
    } else {
      free.emplace(offset, bytes);
    }
  }

  ScratchFile file;
  const bool is_huge;
  const int64_t forks = forks_so_far();
  std::mutex mutex;
  std::map<int64_t, int64_t> free;  // bytes by offset
};

Extent::~Extent() {
  if (!file_->is_ours_alone()) return;
  if (keeps_cached_ || file_->file.discard(offset_, bytes_)) file_->add_free(offset_, bytes_);
}

std::shared_ptr<const ScratchFile> Extent::file() const {
  return {file_, &file_->file};
}

Folder::Folder(const std::string& path) {
  TORCH_CHECK_VALUE(!path.empty(), "slimgrad: the place to page to is empty. Give a folder.");
  try {
    path_ = std::filesystem::absolute(path);
    std::filesystem::create_directories(path_);
    TORCH_CHECK_VALUE(!ScratchFile(path_).is_in_memory(), "slimgrad: can't page to \"", path,
                      "\": its file system (tmpfs or ramfs) keeps files in memory, so paging would free none. Give a "
                      "folder on a disk, such as \"/var/tmp\".");
  } catch (const std::system_error& error) {
    TORCH_CHECK_VALUE(error.code() == std::errc::no_space_on_device, "slimgrad: can't page to \"", path,
                      "\": ", error.code().message(), ". Give a folder that you can write to.");
  }
}

std::vector<std::shared_ptr<PageFile>> Folder::usable_files() {
  std::vector<std::shared_ptr<PageFile>> usable;
  for (const auto& weak : files_) {
    if (auto file = weak.lock(); file && file->is_ours_alone()) usable.push_back(std::move(file));
  }
  files_.assign(usable.begin(), usable.end());
  return usable;
}

std::unique_ptr<Extent> Folder::take(int64_t bytes, bool is_huge) {
  const int64_t unit = is_huge ? kHugePageBytes : kSmallExtentBytes;
  bytes = (bytes + unit - 1) / unit * unit;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<PageFile> growing;
  for (const auto& file : usable_files()) {
    if (file->is_huge != is_huge) continue;
    if (const auto offset = file->take_free(bytes)) return std::make_unique<Extent>(file, *offset, bytes);
    if (file->file.size_bytes() < kFullPageFileBytes) growing = file;
  }
  if (!growing) files_.push_back(growing = std::make_shared<PageFile>(path_, is_huge));
  const int64_t offset = growing->file.extend(bytes);
  if (!growing->file.is_reserved()) {
    throw std::system_error(std::make_error_code(std::errc::operation_not_supported), "it can't reserve blocks");
  }
  return std::make_unique<Extent>(growing, offset, bytes);
}

void Folder::check_room(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (const auto& file : usable_files()) {
    const std::scoped_lock file_lock(file->mutex);
    for (const auto& [offset, free_bytes] : file->free) bytes -= free_bytes;
  }
  // Only reserving blocks tells of quotas.
  if (bytes > 0) ScratchFile(path_).extend(bytes);
}

}  // namespace slimgrad::detail
