#include "slimgrad/device.h"

#include <algorithm>
#include <limits>

#include "slimgrad/modules.h"

namespace slimgrad {
namespace {

at::Device cuda_device_at(int64_t index) {
  TORCH_CHECK(index <= std::numeric_limits<c10::DeviceIndex>::max(), "slimgrad::device::CUDA: the device 'cuda:", index,
              "' doesn't exist. Pass a smaller index, or none for the current device.");
  return {at::kCUDA, static_cast<c10::DeviceIndex>(std::max<int64_t>(index, -1))};
}

at::Device device_named(const std::string& name) {
  try {
    return {name};
  } catch (const c10::Error&) {
    TORCH_CHECK(false, "slimgrad::device::Device: the device '", name,
                "' doesn't exist. Pass a name such as 'cpu' or 'cuda:0'.");
  }
}

}  // namespace

at::Device detail::DeviceCast::target() const {
  return existing_device(name_, device_);
}

at::Tensor detail::DeviceCast::cast(const at::Tensor& tensor, at::Device device) const {
  const bool keeps_format = memory_format_ == at::MemoryFormat::Preserve || tensor.layout() != at::kStrided ||
                            (memory_format_ == at::MemoryFormat::ChannelsLast && tensor.dim() != 4) ||
                            (memory_format_ == at::MemoryFormat::ChannelsLast3d && tensor.dim() != 5);
  if (keeps_format) return tensor.to(device, tensor.scalar_type(), non_blocking_);
  // `to` leaves a transposed tensor as it is if that is already on the device.
  return tensor.to(device, tensor.scalar_type(), non_blocking_, /*copy=*/false, memory_format_)
      .contiguous(memory_format_);
}

namespace device {

CPU::CPU(at::MemoryFormat memory_format) : DeviceCast("slimgrad::device::CPU", at::kCPU, false, memory_format) {}

CUDA::CUDA(std::optional<int64_t> index, bool non_blocking, at::MemoryFormat memory_format)
    : CUDA(cuda_device_at(index.value_or(-1)), non_blocking, memory_format) {}

CUDA::CUDA(at::Device device, bool non_blocking, at::MemoryFormat memory_format)
    : DeviceCast("slimgrad::device::CUDA", device, non_blocking, memory_format) {
  TORCH_CHECK_VALUE(device.is_cuda(), "slimgrad::device::CUDA: '", device,
                    "' isn't a CUDA device. Use slimgrad::device::Device for it.");
}

Device::Device(at::Device device) : DeviceCast("slimgrad::device::Device", device, false, at::MemoryFormat::Preserve) {}

Device::Device(const std::string& device) : Device(device_named(device)) {}

}  // namespace device
}  // namespace slimgrad
