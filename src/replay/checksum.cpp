#include "replay/checksum.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <mutex>
#include <span>
#include <unordered_map>

#include "kernels/cuda/devices.h"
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
at::Tensor checksum_by_operators(const c10::Storage& storage, int64_t begin_byte, int64_t bytes) {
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
  constexpr auto kOddMultiplier = static_cast<int64_t>(cuda::kOddMultiplier);
  sums.add_(at::arange(sums.numel(), sums.options()), kOddMultiplier);
  for (int round = 0; round < 2; ++round) sums.bitwise_xor_(sums.bitwise_right_shift(32)).mul_(kOddMultiplier);
  return sums.sum();
}

// The two ways give different numbers, so a device keeps to the one that it began with.
cuda::CheckedKernels* hash_kernels_of(c10::Device device) {
  static std::mutex mutex;
  static auto* const chosen = new std::unordered_map<c10::Device, cuda::CheckedKernels*>;
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = chosen->find(device); found != chosen->end()) return found->second;
  }
  cuda::CheckedKernels* const kernels = cuda::kernels_for(device, at::kByte);
  const std::scoped_lock lock(mutex);
  return chosen->try_emplace(device, kernels).first->second;
}

at::Tensor device_checksum(const c10::Storage& storage, int64_t begin_byte, int64_t bytes) {
  const OwnOperatorsGuard own;
  const c10::NoGradGuard no_grad;
  cuda::CheckedKernels* const kernels = hash_kernels_of(storage.device());
  if (kernels == nullptr) return checksum_by_operators(storage, begin_byte, bytes);
  at::Tensor sum = at::zeros({}, at::device(storage.device()).dtype(at::kLong));
  TORCH_CHECK(kernels->run(cuda::Operation::kHash, flat_view(storage, at::kByte).narrow(0, begin_byte, bytes), {}, sum),
              "slimgrad: the kernel that takes checksums could not be launched on ", storage.device(), ".");
  return sum;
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

void DeviceComparisons::add(const Checksum& expected, const Checksum& found, int32_t id) {
  constexpr size_t kMostWaitingPairs = 64;  // each number takes a block of the device's allocator
  expected_.push_back(expected.on_device_);
  found_.push_back(found.on_device_);
  ids_.push_back(id);
  if (found_.size() >= kMostWaitingPairs) compare_waiting();
}

void DeviceComparisons::compare_waiting() {
  if (found_.empty()) return;
  const OwnOperatorsGuard own;
  const at::DisableRecordFunctionGuard unobserved;
  differences_.push_back(at::stack(expected_).ne(at::stack(found_)));
  expected_.clear();
  found_.clear();
}

std::optional<int32_t> DeviceComparisons::take_first_difference() {
  if (ids_.empty()) return std::nullopt;
  compare_waiting();
  const OwnOperatorsGuard own;
  const std::vector<int32_t> ids = std::exchange(ids_, {});
  const at::Tensor differs = at::cat(std::exchange(differences_, {})).cpu();
  const std::span flags(differs.const_data_ptr<bool>(), ids.size());
  const auto first = std::ranges::find(flags, true);
  return first == flags.end() ? std::nullopt : std::optional(ids[first - flags.begin()]);
}

void zero_uninitialised(c10::ArrayRef<c10::IValue> results) {
  const OwnOperatorsGuard unseen;
  for_each_tensor(results, [](const at::Tensor& result) {
    if (is_plain(result)) flat_view(result.storage(), at::kByte).zero_();
  });
}

}  // namespace slimgrad::detail
