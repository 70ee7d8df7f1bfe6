#include "paging/device_home.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <bit>
#include <system_error>

#include "memory/resident.h"
#include "offload/pinned_pool.h"

namespace slimgrad::detail {
namespace {

// That is what PyTorch locks for it.
int64_t pinned_size_of(int64_t bytes) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
}

}  // namespace

std::unique_ptr<DeviceHome> DeviceHome::make(Place& place, int64_t bytes) {
  std::unique_ptr<DeviceHome> home(new DeviceHome);
  if (place.has_host() && pinned_size_of(bytes) <= place.free_host_bytes()) {
    try {
      home->bytes_ = at::empty({bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
      pinned_bytes().in_homes += pinned_size_of(bytes);
      return home;
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the system won't lock any more
    }
  }
  if (place.folder() == nullptr) {
    place.note_failure("the pinned memory is used up (SLIMGRAD_PINNED_MEMORY sets its size)");
    return nullptr;
  }
  try {
    home->in_file_ = std::make_unique<Home>(*place.folder(), bytes);
  } catch (const std::system_error& error) {
    place.note_failure(error.code().message());
    return nullptr;
  }
  home->bytes_ = at::from_blob(home->in_file_->pages().data(), {bytes}, at::kByte);
  return home;
}

DeviceHome::~DeviceHome() {
  if (!in_file_ && bytes_.defined()) pinned_bytes().in_homes -= pinned_size_of(bytes_.numel());
}

void DeviceHome::copy_from(const at::Tensor& on_device) const {
  if (in_file_) populate_pages(address(), bytes_.numel(), /*for_writing=*/true);
  bytes_.copy_(on_device, /*non_blocking=*/!in_file_);
  if (in_file_) in_file_->drop();
}

void DeviceHome::copy_to(const at::Tensor& on_device) const {
  on_device.copy_(bytes_, /*non_blocking=*/!in_file_);
  if (in_file_) in_file_->drop();
}

}  // namespace slimgrad::detail
