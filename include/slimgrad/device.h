// Operations that cast data to a device: a tensor, a container of tensors, or any object with a `to(device)`.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "slimgrad/detail/map_tensors.h"
#include "slimgrad/pipes.h"

namespace slimgrad {
namespace detail {

/// What the casts share. Called directly, each returns the type that it was given. A module moves in place.
class DeviceCast : public Operation {
 public:
  template <typename T>
  auto operator()(const T& data) const {
    const at::Device device = target();
    if constexpr (!HoldsTensors<T> && requires { data.to(device); }) {
      return data.to(device);
    } else if constexpr (!HoldsTensors<T> && requires(T module) { module->to(device); }) {
      T module = data;
      module->to(device);
      return module;
    } else {
      return map_tensors(data, [&](const at::Tensor& tensor) { return cast(tensor, device); });
    }
  }

  template <typename T>
  auto forward(const T& data) const {
    return (*this)(data);
  }

  c10::IValue forward(const c10::IValue& data) override { return (*this)(data); }

 protected:
  DeviceCast(std::string_view name, at::Device device, bool non_blocking, at::MemoryFormat memory_format)
      : name_(name), device_(device), non_blocking_(non_blocking), memory_format_(memory_format) {}

 private:
  [[nodiscard]] at::Device target() const;
  [[nodiscard]] at::Tensor cast(const at::Tensor& tensor, at::Device device) const;

  std::string_view name_;
  at::Device device_;
  bool non_blocking_;
  at::MemoryFormat memory_format_;
};

}  // namespace detail

/// A channels-last format applies to the tensors of its rank, and the rest keep theirs. A device that doesn't exist is
/// an error when the operation runs.
namespace device {

/// Casts to the CPU. The copy is complete on return.
class CPU final : public detail::DeviceCast {
 public:
  explicit CPU(at::MemoryFormat memory_format = at::MemoryFormat::Preserve);
};

/// Casts to a CUDA device: the current one, without an index or with a negative one.
class CUDA final : public detail::DeviceCast {
 public:
  explicit CUDA(std::optional<int64_t> index = std::nullopt, bool non_blocking = false,
                at::MemoryFormat memory_format = at::MemoryFormat::Preserve);
  explicit CUDA(at::Device device, bool non_blocking = false,
                at::MemoryFormat memory_format = at::MemoryFormat::Preserve);
};

/// Casts to any device.
class Device final : public detail::DeviceCast {
 public:
  explicit Device(at::Device device);
  explicit Device(const std::string& device);
};

}  // namespace device
}  // namespace slimgrad
