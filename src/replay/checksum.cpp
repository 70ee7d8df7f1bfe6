#include "replay/checksum.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "torch/kernel_state.h"
#include "torch/parallel.h"
#include "torch/stack.h"
#include "torch/view.h"

// Declared here because most systems have xxHash's library, which their package managers use, and few its header.
// cmake/SlimgradXxHash.cmake names the function.
extern "C" uint64_t SLIMGRAD_XXH3(const void* data, size_t bytes, uint64_t seed);

namespace slimgrad::detail {
namespace {

constexpr int64_t kHashedChunkBytes = int64_t{256} * 1024;

// Each chunk is hashed with its position, and the sum of those hashes doesn't depend on which thread took which.
uint64_t host_checksum(std::string_view bytes) {
  if (std::ssize(bytes) <= kHashedChunkBytes) return hash_bytes(bytes);
  std::atomic<uint64_t> sum = 0;
  parallel_for((std::ssize(bytes) - 1) / kHashedChunkBytes + 1, /*grain=*/1, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      sum += hash_combine(hash_bytes(bytes.substr(chunk * kHashedChunkBytes, kHashedChunkBytes)), chunk);
    }
  });
  return sum;
}

// The bytes are a square matrix of 64-bit words, whose row and column sums are mixed with their positions. Unlike a
// hash made of elementwise operators, that takes no temporary of the tensor's size.
at::Tensor device_checksum(const c10::Storage& storage, int64_t begin_byte, int64_t bytes) {
  const OwnOperatorsGuard own;
  const c10::NoGradGuard no_grad;
  const at::Tensor all_bytes = flat_view(storage, at::kByte);
  const int64_t end_byte = begin_byte + bytes;
  const int64_t first_word = (begin_byte + 7) / 8;
  const int64_t count = std::max<int64_t>(end_byte / 8 - first_word, 0);
  const int64_t columns = std::max<int64_t>(static_cast<int64_t>(std::sqrt(static_cast<double>(count))), 1);
  const int64_t square = count / columns * columns;
  const at::Tensor words = flat_view(storage, at::kLong).slice(0, first_word, first_word + count);
  const at::Tensor matrix = words.slice(0, 0, square).view({square / columns, columns});
  const int64_t head_end = std::min(first_word * 8, end_byte);
  at::Tensor sums = at::cat({matrix.sum(0), matrix.sum(1), words.slice(0, square),
                             all_bytes.slice(0, begin_byte, head_end).to(at::kLong),
                             all_bytes.slice(0, head_end + 8 * count, end_byte).to(at::kLong)});
  constexpr auto kOddMultiplier = static_cast<int64_t>(0x9e3779b97f4a7c15);
  sums.add_(at::arange(sums.numel(), sums.options()), kOddMultiplier);
  for (int round = 0; round < 2; ++round) sums.bitwise_xor_(sums.bitwise_right_shift(32)).mul_(kOddMultiplier);
  return sums.sum();
}

}  // namespace

uint64_t hash_bytes(std::string_view bytes, uint64_t seed) {
  return SLIMGRAD_XXH3(bytes.data(), bytes.size(), seed);
}

uint64_t hash_combine(uint64_t seed, uint64_t value) {
  const std::array words{seed, value};
  return hash_bytes({reinterpret_cast<const char*>(words.data()), sizeof words});
}

Checksum::Checksum(const c10::Storage& storage, int64_t begin_byte, int64_t bytes) {
  bytes = std::min(bytes, bytes_of(storage) - begin_byte);
  if (bytes <= 0) return;
  if (storage.device().is_cpu()) {
    on_host_ = host_checksum({static_cast<const char*>(storage.data()) + begin_byte, static_cast<size_t>(bytes)});
  } else {
    on_device_ = device_checksum(storage, begin_byte, bytes);
  }
}

Checksum::Checksum(const at::Tensor& tensor)
    : Checksum(tensor.storage(), View(tensor).begin_byte(), View(tensor).span_bytes()) {}

at::Tensor Checksum::differs_on_device(const Checksum& other) const {
  const OwnOperatorsGuard own;
  return on_device_.ne(other.on_device_);
}

bool Checksum::operator==(const Checksum& other) const {
  if (!is_on_device() || !other.is_on_device()) {
    return is_on_device() == other.is_on_device() && on_host_ == other.on_host_;
  }
  const OwnOperatorsGuard own;
  return on_device_.equal(other.on_device_);
}

void zero_uninitialised(c10::ArrayRef<c10::IValue> results) {
  const OwnOperatorsGuard unseen;
  for_each_tensor(results, [](const at::Tensor& result) {
    if (is_plain(result)) flat_view(result.storage(), at::kByte).zero_();
  });
}

}  // namespace slimgrad::detail
