// Checksums, which tell whether a tensor that was computed twice, or read twice, had the same bytes both times.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace slimgrad::detail {

/// XXH3, on the calling thread.
uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0);

/// A hash of `seed` and `value`, in that order.
uint64_t hash_combine(uint64_t seed, uint64_t value);

/// Of every byte in a range of a storage. On an accelerator it is computed there and stays there, so the host waits
/// only when two are compared.
class Checksum {
 public:
  /// On the CPU it allocates no tensor, so it may be called from inside an allocation.
  Checksum(const c10::Storage& storage, int64_t begin_byte, int64_t bytes);

  /// Of the memory from the first element of a plain tensor to its last.
  explicit Checksum(const at::Tensor& tensor);

  /// A boolean scalar on the device, for a checksum that `is_on_device`. Nothing waits for it.
  [[nodiscard]] at::Tensor differs_on_device(const Checksum& other) const;
  [[nodiscard]] bool is_on_device() const { return on_device_.defined(); }

  /// The value of a checksum that isn't on a device.
  [[nodiscard]] uint64_t on_host() const { return on_host_; }

  bool operator==(const Checksum& other) const;

 private:
  friend class DeviceComparisons;

  uint64_t on_host_ = 0;
  at::Tensor on_device_;
};

/// Pairs of checksums on one device. They are compared many at a time, and the host waits only for the verdict.
class DeviceComparisons {
 public:
  void add(const Checksum& expected, const Checksum& found, int32_t id);

  /// The id of the first pair that differed since the last call.
  std::optional<int32_t> take_first_difference();

 private:
  void compare_waiting();

  std::vector<at::Tensor> expected_;
  std::vector<at::Tensor> found_;
  std::vector<at::Tensor> differences_;
  std::vector<int32_t> ids_;
};

/// Fills the results of `torch.empty` or the like with zeros, so that the parts which a kernel never writes have the
/// same checksum in every run.
void zero_uninitialised(c10::ArrayRef<c10::IValue> results);

}  // namespace slimgrad::detail
