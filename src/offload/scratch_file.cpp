#include "offload/scratch_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>
#include <utility>

namespace slimgrad::detail {
namespace {

[[noreturn]] void throw_file_error(int code = errno) {
  throw std::system_error(code, std::generic_category());
}

int open_unnamed(const std::filesystem::path& folder) {
  int descriptor = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (descriptor >= 0) return descriptor;
  // Some file systems, such as NFS, can only remove a name afterwards.
  std::string path = folder / "slimgrad-XXXXXX";
  descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) throw_file_error();
  unlink(path.c_str());
  return descriptor;
}

}  // namespace

ScratchFile::ScratchFile(const std::filesystem::path& folder) : descriptor_(open_unnamed(folder)) {}

ScratchFile::~ScratchFile() {
  close(descriptor_);
}

int64_t ScratchFile::extend(int64_t bytes) {
  rlimit limit{};  // going over it raises a signal that kills
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(size_bytes_ + bytes, limit.rlim_cur)) {
    throw_file_error(EFBIG);
  }
  while (is_reserved_ && fallocate(descriptor_, 0, size_bytes_, bytes) != 0) {
    if (errno != EINTR && errno != EOPNOTSUPP) throw_file_error();
    is_reserved_ = errno != EOPNOTSUPP;
  }
  return std::exchange(size_bytes_, size_bytes_ + bytes);
}

// Punching a hole would give the blocks up, and on some file systems would wait for the disk to trim them.
bool ScratchFile::discard(int64_t offset, int64_t bytes) const {
  return fallocate(descriptor_, FALLOC_FL_ZERO_RANGE, offset, bytes) == 0 || errno == EOPNOTSUPP;
}

bool ScratchFile::is_in_memory() const {
  struct statfs system{};
  return fstatfs(descriptor_, &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

void ScratchFile::confirm_writes() const {
  if (is_reserved_) return;
  // The kernel reports a lost write to one sync only, and it may be another thread's write. So the error is kept.
  const std::scoped_lock lock(sync_mutex_);
  if (sync_error_ == 0 && fdatasync(descriptor_) != 0) sync_error_ = errno;
  if (sync_error_ != 0) throw_file_error(sync_error_);
}

void ScratchFile::write(int64_t offset, std::span<const char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw_file_error(count == 0 ? ENOSPC : errno);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

bool ScratchFile::read(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_file_error();
    if (count == 0) return false;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return true;
}

}  // namespace slimgrad::detail
