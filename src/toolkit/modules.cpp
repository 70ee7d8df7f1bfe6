#include "slimgrad/modules.h"

#include <ATen/DeviceAccelerator.h>

#include <vector>

#include "torch/placement.h"

namespace slimgrad {
namespace {

std::vector<at::Tensor> parameters_then_buffers(const torch::nn::Module& module) {
  std::vector<at::Tensor> tensors = module.parameters();
  for (at::Tensor& buffer : module.buffers()) tensors.push_back(std::move(buffer));
  return tensors;
}

}  // namespace

std::optional<at::Device> get_module_device(const torch::nn::Module& module) {
  for (const at::Tensor& tensor : parameters_then_buffers(module)) {
    if (tensor.defined()) return tensor.device();
  }
  return std::nullopt;
}

std::optional<at::ScalarType> get_module_dtype(const torch::nn::Module& module) {
  for (const at::Tensor& tensor : parameters_then_buffers(module)) {
    if (tensor.defined() && tensor.is_floating_point()) return tensor.scalar_type();
  }
  return std::nullopt;
}

at::Device detail::existing_device(std::string_view call, at::Device device) {
  const at::DeviceType type = device.type();
  const bool linked = detail::is_linked(type);
  if (linked && !at::accelerator::isAccelerator(type)) return device;

  const int count = detail::device_count(type);
  TORCH_CHECK(count > 0, call, ": the device '", device, "' doesn't exist: ", c10::DeviceTypeName(type),
              " is not available here. Use the CPU, or check the driver and that PyTorch was built for it.");
  TORCH_CHECK(device.index() < count, call, ": the device '", device, "' doesn't exist. Choose an index from 0 to ",
              count - 1, ".");
  return device.has_index() ? device : detail::current_device(type);
}

}  // namespace slimgrad
