// A file without a name.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <span>

namespace slimgrad::detail {

/// No folder lists it, so no other user or process can open it, and the system takes it back when the last process
/// that holds it ends, however that happens. Failures are thrown as std::system_error. Any thread may read and write.
class ScratchFile {
 public:
  explicit ScratchFile(const std::filesystem::path& folder);
  ~ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  /// Claims room on the disk at the end of the file, and returns its offset. One thread at a time may call it.
  int64_t extend(int64_t bytes);
  [[nodiscard]] int64_t size_bytes() const { return size_bytes_; }

  /// Whether `extend` has been able to set blocks aside, so that no write to them can find the disk full.
  [[nodiscard]] bool is_reserved() const { return is_reserved_; }
  /// Where the system can, forgets what a range holds, so that it is never written out. False if its blocks were lost.
  [[nodiscard]] bool discard(int64_t offset, int64_t bytes) const;

  /// For mapping it.
  [[nodiscard]] int descriptor() const { return descriptor_; }

  /// Whether the file system has no disk behind it.
  [[nodiscard]] bool is_in_memory() const;

  void write(int64_t offset, std::span<const char> bytes) const;
  /// Throws if earlier writes will fail to reach the disk. Where `extend` can't reserve blocks, as on NFS, a full disk
  /// or quota shows only when the file is synced, so this waits for that.
  void confirm_writes() const;
  /// False if the file ends too soon.
  [[nodiscard]] bool read(int64_t offset, std::span<char> bytes) const;

 private:
  int descriptor_;
  int64_t size_bytes_ = 0;
  std::atomic<bool> is_reserved_ = true;
  mutable std::mutex sync_mutex_;
  mutable int sync_error_ = 0;
};

}  // namespace slimgrad::detail
