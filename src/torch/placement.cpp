#include "torch/placement.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include "torch/kernel_state.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

// The driver is loaded by the time that a CUDA stream exists, and needs no header.
bool asks_driver_if_capturing(const c10::Stream& stream) {
  using IsCapturing = int (*)(void* stream, int* status);
  static const auto is_capturing = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);  // NOLINT(hicpp-signed-bitwise)
    return reinterpret_cast<IsCapturing>(driver != nullptr ? dlsym(driver, "cuStreamIsCapturing") : nullptr);
  }();
  int status = 0;
  return is_capturing != nullptr && is_capturing(stream.native_handle(), &status) == 0 && status != 0;
}

// Older releases of PyTorch can't be asked.
template <typename Backend>
bool asks_if_capturing(const Backend& backend, const c10::Stream& stream) {
  if constexpr (requires { backend.isStreamCapturing(stream); }) return backend.isStreamCapturing(stream);
  return stream.device().is_cuda() && asks_driver_if_capturing(stream);
}

}  // namespace

std::optional<c10::Device> requested_accelerator(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (!argument.isDevice()) continue;
    const c10::Device device = argument.toDevice();
    if (!at::isAccelerator(device.type()) || !c10::impl::hasDeviceGuardImpl(device.type())) return std::nullopt;
    const auto& backend = *c10::impl::getDeviceGuardImpl(device.type());
    if (std::max<int>(device.index(), 0) >= device_count(device.type()))
      return std::nullopt;  // the operator will say so
    at::globalContext().lazyInitDevice(device.type());
    return device.has_index() ? device : backend.getDevice();
  }
  return std::nullopt;
}

bool is_linked(c10::DeviceType type) {
  return c10::impl::hasDeviceGuardImpl(type);
}

int device_count(c10::DeviceType type) {
  // Where CUDA has no device, a fake tensor, as in `torch.compile`, leaves a guard behind that claims to have one.
  if (!is_linked(type) || (type == at::kCUDA && !at::hasCUDA())) return 0;
  return c10::impl::getDeviceGuardImpl(type)->deviceCount();
}

int count_accelerators() {
  const auto type = at::accelerator::getAccelerator();
  return type ? device_count(*type) : 0;
}

c10::Device current_device(c10::DeviceType type) {
  return c10::impl::getDeviceGuardImpl(type)->getDevice();
}

c10::Stream current_stream(c10::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

c10::Stream side_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStreamFromGlobalPool(device);
}

void record_use_on(const c10::Storage& storage, c10::Stream stream) {
  c10::impl::getDeviceGuardImpl(stream.device_type())->recordDataPtrOnStream(storage.data_ptr(), stream);
}

void order_after(c10::Stream earlier, c10::Stream later) {
  if (earlier == later) return;
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(later);
}

bool is_capturing(c10::Device device) {
  return !device.is_cpu() && asks_if_capturing(*c10::impl::getDeviceGuardImpl(device.type()), current_stream(device));
}

void record_current_stream(c10::ArrayRef<c10::IValue> arguments, c10::Device device) {
  const OwnOperatorsGuard own;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_plain(tensor) && tensor.device() == device) tensor.record_stream(current_stream(device));
  });
}

}  // namespace slimgrad::detail
