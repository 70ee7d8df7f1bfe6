#include "offload/pinned_pool.h"

#include <ATen/ops/empty.h>
#include <slimgrad/bytes.h>

#include <bit>
#include <cstdlib>

#include "memory/limit.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail {
namespace {

// PyTorch rounds pinned memory up to a power of two. In pieces, a large tensor wastes little, and leaves buffers that
// serve any other size.
constexpr int64_t kLargestPinnedBytes = 8_MiB;

}  // namespace

int64_t most_pinned_bytes() {
  const char* const bound = std::getenv("SLIMGRAD_PINNED_MEMORY");
  return bound != nullptr ? parse_bytes(bound) : available_host_bytes() / 2 / ranks_on_host();
}

PinnedBytes& pinned_bytes() {
  static PinnedBytes bytes;
  return bytes;
}

std::vector<at::Tensor> PinnedPool::take(int64_t bytes) {
  std::vector<at::Tensor> buffers;
  while (bytes > 0) {
    at::Tensor buffer = take_one(static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min(bytes, kLargestPinnedBytes))));
    if (!buffer.defined()) {
      give_back(std::move(buffers));
      return {};
    }
    bytes -= buffer.numel();
    buffers.push_back(std::move(buffer));
  }
  return buffers;
}

at::Tensor PinnedPool::take_one(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto idle = idle_.lower_bound(bytes);
  const bool may_grow = pinned_bytes_ + pinned_bytes().in_homes + bytes <= most_bytes_;
  if (idle != idle_.end() && (idle->first == bytes || !may_grow)) return std::move(idle_.extract(idle).mapped());
  if (!may_grow) return {};
  try {
    const OwnOperatorsGuard own;
    at::Tensor buffer = at::empty({bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    pinned_bytes_ += bytes;
    pinned_bytes().in_pools += bytes;
    return buffer;
  } catch (const c10::Error&) {  // the system won't lock any more
    return {};
  }
}

void PinnedPool::give_back(std::vector<at::Tensor> buffers) {
  const std::scoped_lock lock(mutex_);
  for (at::Tensor& buffer : buffers) idle_.emplace(buffer.numel(), std::move(buffer));
}

int64_t PinnedPool::free_bytes() {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = most_bytes_ - pinned_bytes_ - pinned_bytes().in_homes;
  for (const auto& [buffer_bytes, buffer] : idle_) bytes += buffer_bytes;
  return bytes;
}

}  // namespace slimgrad::detail
