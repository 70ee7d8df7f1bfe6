// Offloading to files. Transfers run on a thread pool, whose threads touch bytes and never a tensor.
#include <c10/core/thread_pool.h>
#include <slimgrad/bytes.h>
#include <unistd.h>

#include <future>
#include <string_view>
#include <system_error>

#include "offload/backend.h"
#include "offload/scratch_file.h"
#include "replay/checksum.h"
#include "torch/kernel_state.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

// A piece is hashed while it is in the cache.
constexpr size_t kFilePieceBytes = 256_KiB;
// A file goes when the last storage in it does, so where steps overlap it must not be filled for ever.
constexpr int64_t kFullFileBytes = 1_GiB;
constexpr int kTransferThreads = 4;

std::future<uint64_t> start_transfer(std::function<uint64_t()> transfer) {
  struct Workers {
    pid_t process = getpid();
    c10::ThreadPool pool{kTransferThreads};
  };
  // Never destroyed, since graphs may outlive static objects. A forked child has no threads, and starts its own.
  static std::atomic<Workers*> current = nullptr;
  Workers* workers = current;
  if (workers == nullptr || workers->process != getpid()) {
    auto started = std::make_unique<Workers>();
    if (current.compare_exchange_strong(workers, started.get())) workers = started.release();
  }
  const auto task = std::make_shared<std::packaged_task<uint64_t()>>(std::move(transfer));
  std::future<uint64_t> result = task->get_future();
  workers->pool.run([task] { (*task)(); });
  return result;
}

/// Calls `move(offset, piece)` until it returns false, and returns the checksum of the pieces so far.
template <typename Byte, typename Move>
uint64_t move_in_pieces(std::span<Byte> bytes, const Move& move) {
  uint64_t checksum = bytes.size();
  for (size_t offset = 0; offset < bytes.size(); offset += kFilePieceBytes) {
    const auto piece = bytes.subspan(offset, std::min(kFilePieceBytes, bytes.size() - offset));
    if (!move(static_cast<int64_t>(offset), piece)) break;
    checksum = hash_bytes({piece.data(), piece.size()}, checksum);
  }
  return checksum;
}

class FolderBackend final : public OffloadBackend, public std::enable_shared_from_this<FolderBackend> {
 public:
  explicit FolderBackend(const std::string& folder) : folder_(std::filesystem::absolute(folder)) {}

  [[nodiscard]] bool relieves(c10::Device /*device*/) const override { return true; }
  [[nodiscard]] const std::string& name() const override { return folder_; }
  std::unique_ptr<OffloadedStorage> send(const c10::Storage& storage) override;

  using OffloadBackend::note_failure;

 private:
  bool has_room_for(int64_t bytes) override {
    try {
      ScratchFile(folder_).extend(bytes);
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  std::string folder_;
  std::mutex mutex_;
  std::weak_ptr<ScratchFile> file_;
  pid_t file_owner_ = 0;  // a forked process would write over its parent's data
};

/// An accelerator's bytes pass through host memory, and the caller waits for that leg.
class StorageInFile final : public OffloadedStorage {
 public:
  StorageInFile(std::shared_ptr<FolderBackend> backend, std::shared_ptr<ScratchFile> file, int64_t offset,
                const c10::Storage& storage)
      : backend_(std::move(backend)), file_(std::move(file)), offset_(offset) {
    const OwnOperatorsGuard own;
    on_host_ = storage.device().is_cpu() ? storage : flat_view(storage, at::kByte).cpu().storage();
    const std::span bytes(static_cast<const char*>(on_host_.data()), on_host_.nbytes());
    transfer_ = start_transfer([this, bytes] {
      const uint64_t checksum = move_in_pieces(bytes, [&](int64_t at, std::span<const char> piece) {
        file_->write(offset_ + at, piece);
        return !cancelled_;
      });
      if (!cancelled_) file_->confirm_writes();
      return checksum;
    });
  }

  ~StorageInFile() override { StorageInFile::cancel_fetching(); }
  StorageInFile(const StorageInFile&) = delete;
  StorageInFile& operator=(const StorageInFile&) = delete;

  bool is_sent() override { return transfer_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

  bool finish_sending() override {
    const c10::Storage original = std::exchange(on_host_, {});
    try {
      checksum_ = transfer_.get();
      return true;
    } catch (const std::system_error& error) {
      backend_->note_failure(error.code().message(), bytes_of(original));
      return false;
    }
  }

  void start_fetching(const c10::Storage& into) override {
    on_host_ = into.device().is_cpu() ? into : allocate_storage(bytes_of(into), at::kCPU);
    into_ = into;
    cancelled_ = false;
    const std::span bytes(static_cast<char*>(on_host_.mutable_data()), on_host_.nbytes());
    transfer_ = start_transfer([this, bytes] {
      return move_in_pieces(
          bytes, [&](int64_t at, std::span<char> piece) { return !cancelled_ && file_->read(offset_ + at, piece); });
    });
  }

  void finish_fetching() override {
    const c10::Storage on_host = std::exchange(on_host_, {});
    const c10::Storage into = std::exchange(into_, {});
    std::string fault;
    try {
      if (transfer_.get() != checksum_) fault = "its file was cut short or changed";
    } catch (const std::system_error& error) {
      fault = error.code().message();
    }
    TORCH_CHECK(fault.empty(), "slimgrad: a tensor that was offloaded to ", backend_->name(),
                " can't be read back: ", fault, ". Check the disk, or choose another folder.");
    const OwnOperatorsGuard own;
    if (!into.is_alias_of(on_host)) flat_view(into, at::kByte).copy_(flat_view(on_host, at::kByte));
  }

  void cancel_fetching() override {
    cancelled_ = true;
    if (transfer_.valid()) std::exchange(transfer_, {}).wait();
    on_host_ = into_ = {};
  }

 private:
  std::shared_ptr<FolderBackend> backend_;
  std::shared_ptr<ScratchFile> file_;
  int64_t offset_;
  uint64_t checksum_ = 0;
  c10::Storage on_host_;
  c10::Storage into_;
  std::atomic<bool> cancelled_ = false;
  std::future<uint64_t> transfer_;
};

std::unique_ptr<OffloadedStorage> FolderBackend::send(const c10::Storage& storage) {
  try {
    std::unique_lock lock(mutex_);
    std::shared_ptr<ScratchFile> file = file_.lock();
    if (!file || file->size_bytes() >= kFullFileBytes || file_owner_ != getpid()) {
      file_ = file = std::make_shared<ScratchFile>(folder_);
      file_owner_ = getpid();
    }
    const int64_t offset = file->extend(bytes_of(storage));
    lock.unlock();
    return std::make_unique<StorageInFile>(shared_from_this(), std::move(file), offset, storage);
  } catch (const std::system_error& error) {
    note_failure(error.code().message(), bytes_of(storage));
    return nullptr;
  }
}

}  // namespace

std::shared_ptr<OffloadBackend> open_folder_backend(const std::string& folder) {
  try {
    std::filesystem::create_directories(folder);
    TORCH_CHECK_VALUE(!ScratchFile(folder).is_in_memory(), "slimgrad: can't offload to \"", folder,
                      "\": its file system (tmpfs or ramfs) keeps files in memory, so offloading would free none. Give "
                      "a folder on a disk, such as \"/var/tmp\", or \"cpu\" for an accelerator's tensors.");
  } catch (const std::system_error& error) {
    const bool is_only_full = error.code() == std::errc::no_space_on_device;
    TORCH_CHECK_VALUE(is_only_full, "slimgrad: can't offload to \"", folder, "\": ", error.code().message(),
                      ". Give \"cpu\" or a folder that you can write to.");
  }
  return std::make_shared<FolderBackend>(folder);
}

}  // namespace slimgrad::detail
