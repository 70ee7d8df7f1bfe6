// Makes the device known to PyTorch.
#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include <cstring>

#include "device.h"
#include "generator.h"
#include "memory.h"
#include "streams.h"

namespace testdev {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return device().index(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override { return new_generator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }

  // As on CUDA, the storage's materializer hears nothing of it, and its allocator is asked unless the size is zero.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    const c10::DeviceGuard on_its_device(storage.device());
    c10::DataPtr data = bytes == 0 ? c10::DataPtr(nullptr, storage.device()) : storage.allocator()->allocate(bytes);
    begin_kernel(current_stream());
    const size_t kept_bytes = std::min(bytes, storage.nbytes());
    if (kept_bytes > 0) std::memcpy(data.get(), storage.data(), kept_bytes);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

[[maybe_unused]] const bool registered = [] {
  c10::register_privateuse1_backend("testdev");
  c10::SetAllocator(kType, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

TORCH_LIBRARY(testdev, library) {
  library.def("set_capacity", set_capacity);
  library.def("set_unusable", set_unusable);
  library.def("set_statistics", set_statistics);
  library.def("set_split", set_split);
  library.def("set_running_totals", set_running_totals);
  library.def("set_tuning_differs", set_tuning_differs);
  library.def("take_races", take_races);
  library.def("take_statistics_reads", take_statistics_reads);
  library.def("take_host_waits", take_host_waits);
  library.def("take_rnn_reseed", take_rnn_reseed);
  library.def("manual_seed", [](int64_t seed) { at::Generator(default_generator()).set_current_seed(seed); });
  library.def("get_rng_state", [] { return default_generator().get_state(); });
  library.def("set_rng_state", [](const at::Tensor& state) { at::Generator(default_generator()).set_state(state); });
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

// A few of CUDA's rules. PyTorch's macros want the library to be called `m`.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(softmax, int, fp32_set_opt_dtype)
}

}  // namespace testdev
