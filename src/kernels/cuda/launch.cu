// The one file that nvcc compiles. It includes none of PyTorch's headers, which would take it from seconds to minutes.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/cuda/launch.h"

namespace slimgrad::detail::cuda {
namespace {

constexpr int kBlockThreads = 256;
constexpr int64_t kMostHashBlocks = 1024;  // enough to fill any GPU, and few enough to add up with atomics

template <Operation kOperation, typename T>
__global__ void __launch_bounds__(kBlockThreads) bits_kernel(Job job) {
  run_thread<kOperation, T>(job, static_cast<int64_t>(blockIdx.x) * kBlockThreads + threadIdx.x);
}

__global__ void __launch_bounds__(kBlockThreads) hash_kernel(Job job) {
  unsigned long long sum = hash_share(job, static_cast<int64_t>(blockIdx.x) * kBlockThreads + threadIdx.x,
                                      static_cast<int64_t>(gridDim.x) * kBlockThreads);
  for (int distance = warpSize / 2; distance > 0; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
  if (threadIdx.x % warpSize == 0) atomicAdd(static_cast<unsigned long long*>(job.result), sum);
}

struct OnStream {
  template <Operation kOperation, typename T>
  void run(const Job& job) const {
    const auto blocks = static_cast<unsigned>((job.threads() + kBlockThreads - 1) / kBlockThreads);
    bits_kernel<kOperation, T><<<blocks, kBlockThreads, 0, stream>>>(job);
  }

  void hash(const Job& job) const {
    const int64_t blocks = (job.threads() + kBlockThreads - 1) / kBlockThreads;
    hash_kernel<<<static_cast<unsigned>(blocks < kMostHashBlocks ? blocks : kMostHashBlocks), kBlockThreads, 0,
                  stream>>>(job);
  }

  cudaStream_t stream;
};

}  // namespace

// The runtime is linked statically, so the last error is ours alone. It shares the driver's contexts with PyTorch's.
const char* launch(const Job& job, int device, void* stream) {
  if (cudaSetDevice(device) == cudaSuccess) {
    dispatch<__half, __nv_bfloat16>(job, OnStream{static_cast<cudaStream_t>(stream)});
  }
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  const bool beside_a_capture = cudaGetLastError() == cudaErrorStreamCaptureImplicit;  // `launch` reports the others
  return beside_a_capture || status != cudaStreamCaptureStatusNone;
}

}  // namespace slimgrad::detail::cuda
