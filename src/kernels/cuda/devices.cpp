#include "kernels/cuda/devices.h"

#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "kernels/cuda/launch.h"
#include "torch/placement.h"

namespace slimgrad::detail::cuda {
namespace {

std::atomic<CheckedKernels*> stand_in_kernels = nullptr;

#ifdef SLIMGRAD_WITH_CUDA

constexpr bool kHasCudaKernels = true;

/// Runs jobs on the calling thread's current stream, as PyTorch's operators do.
class GpuLauncher final : public Launcher {
 public:
  explicit GpuLauncher(c10::Device device) : device_(device) {}

  const char* launch(const Job& job) override {
    const c10::DeviceGuard guard(device_);
    return cuda::launch(job, device_.index(), stream());
  }

  bool may_wait() override {
    const c10::DeviceGuard guard(device_);
    return !is_capturing(stream());
  }

 private:
  [[nodiscard]] void* stream() const { return current_stream(device_).native_handle(); }

  c10::Device device_;
};

CheckedKernels* kernels_of_gpu(c10::Device device) {
  static std::mutex mutex;
  static auto* const all = new std::map<c10::DeviceIndex, CheckedKernels>;  // never destroyed: graphs may outlive it
  const std::scoped_lock lock(mutex);
  const auto found = all->find(device.index());
  if (found != all->end()) return &found->second;
  return &all->try_emplace(device.index(), device, std::make_unique<GpuLauncher>(device)).first->second;
}

#else

constexpr bool kHasCudaKernels = false;

CheckedKernels* kernels_of_gpu(c10::Device /*device*/) {
  return nullptr;
}

#endif

}  // namespace

CheckedKernels* kernels_for(c10::Device device, at::ScalarType dtype) {
  CheckedKernels* kernels = stand_in_kernels;
  if (kernels == nullptr || kernels->device() != device) kernels = device.is_cuda() ? kernels_of_gpu(device) : nullptr;
  return kernels != nullptr && kernels->serve(dtype) ? kernels : nullptr;
}

StandInKernels::StandInKernels(CheckedKernels& kernels) {
  stand_in_kernels = &kernels;
}

StandInKernels::~StandInKernels() {
  stand_in_kernels = nullptr;
}

// For diagnostics.
TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  library.def("has_cuda_kernels() -> bool", [] { return kHasCudaKernels; });
  library.def("uses_cuda_kernels(int device_index) -> bool", [](int64_t index) {
    return kernels_for({c10::kCUDA, static_cast<c10::DeviceIndex>(index)}, at::kFloat) != nullptr;
  });
}

}  // namespace slimgrad::detail::cuda
