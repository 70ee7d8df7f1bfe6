// What one thread of a CUDA kernel does: one byte of bits, and its eight elements.
//
// nvcc compiles this for the GPU and the tests compile it for the host, so it includes neither PyTorch nor CUDA.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define SLIMGRAD_HOST_DEVICE __host__ __device__
#else
#define SLIMGRAD_HOST_DEVICE
#endif

namespace slimgrad::detail::cuda {

enum class Operation {
  kPack,    ///< bit = !(x <= 0)
  kUnpack,  ///< y = bit ? 1 : 0
  kSelect,  ///< y = bit ? x : 0
  kScale,   ///< y = x * (bit ? scale : 0)
  kHash,    ///< Adds a hash of `count` bytes of x to the 64-bit number at `result`.
};

/// 2^64 over the golden ratio.
inline constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;

enum class Element { kByte, kHalf, kBFloat16, kFloat, kDouble };

/// One launch. Element `i` is bit `i % 8` of byte `i / 8`, and the last byte's spare bits are zero.
struct Job {
  Operation operation;
  Element element;
  int64_t count;
  const void* x;        ///< null for kUnpack
  const uint8_t* bits;  ///< null for kPack
  void* result;         ///< bits for kPack, else y
  double scale;

  [[nodiscard]] SLIMGRAD_HOST_DEVICE int64_t threads() const { return (count + 7) / 8; }
};

/// Aligned, so that a GPU moves it in one or a few instructions.
template <typename T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Octet {
  T elements[8];

  SLIMGRAD_HOST_DEVICE static bool lies_at(const T* address, int count) {
    return count == 8 && reinterpret_cast<uintptr_t>(address) % alignof(Octet) == 0;
  }

  SLIMGRAD_HOST_DEVICE void load(const T* from, int count) {
    if (lies_at(from, count)) {
      *this = *reinterpret_cast<const Octet*>(from);
      return;
    }
    for (int i = 0; i < 8; ++i) {  // a fixed count unrolls, which keeps the elements in registers
      if (i < count) elements[i] = from[i];
    }
  }

  SLIMGRAD_HOST_DEVICE void store(T* to, int count) const {
    if (lies_at(to, count)) {
      *reinterpret_cast<Octet*>(to) = *this;
      return;
    }
    for (int i = 0; i < 8; ++i) {
      if (i < count) to[i] = elements[i];
    }
  }
};

template <Operation kOperation, typename T>
SLIMGRAD_HOST_DEVICE void run_thread(const Job& job, int64_t thread) {
  using Number = std::conditional_t<std::is_same_v<T, double>, double, float>;  // what PyTorch computes `T` in
  const int64_t first = 8 * thread;
  if (first >= job.count) return;
  const int count = job.count - first < 8 ? static_cast<int>(job.count - first) : 8;

  Octet<T> octet{};  // zeros past the end
  if constexpr (kOperation != Operation::kUnpack) octet.load(static_cast<const T*>(job.x) + first, count);
  if constexpr (kOperation == Operation::kPack) {
    unsigned byte = 0;
    for (unsigned i = 0; i < 8; ++i) byte |= static_cast<Number>(octet.elements[i]) <= 0 ? 0U : 1U << i;
    static_cast<uint8_t*>(job.result)[thread] = static_cast<uint8_t>(byte);
  } else {
    const unsigned byte = job.bits[thread];
    for (unsigned i = 0; i < 8; ++i) {
      const bool bit = (byte >> i & 1U) != 0;
      T& element = octet.elements[i];
      if constexpr (kOperation == Operation::kUnpack) {
        element = static_cast<T>(bit ? 1.0F : 0.0F);
      } else if constexpr (kOperation == Operation::kSelect) {
        element = bit ? element : static_cast<T>(0.0F);
      } else {
        element = static_cast<T>(static_cast<Number>(element) * (bit ? static_cast<Number>(job.scale) : 0));
      }
    }
    octet.store(static_cast<T*>(job.result) + first, count);
  }
}

/// One thread's part of a hash. Each word is mixed with its position, so the sum doesn't depend on who took which.
SLIMGRAD_HOST_DEVICE inline uint64_t hash_share(const Job& job, int64_t thread, int64_t threads) {
  const auto* const bytes = static_cast<const uint8_t*>(job.x);
  const bool is_aligned = reinterpret_cast<uintptr_t>(bytes) % 8 == 0;
  uint64_t sum = 0;
  for (int64_t word = thread; 8 * word < job.count; word += threads) {
    uint64_t mixed = 0;
    if (is_aligned && 8 * word + 8 <= job.count) {
      mixed = reinterpret_cast<const uint64_t*>(bytes)[word];
    } else {
      for (unsigned i = 0; i < 8 && 8 * word + i < job.count; ++i) mixed |= uint64_t{bytes[8 * word + i]} << (8 * i);
    }
    mixed += kOddMultiplier * static_cast<uint64_t>(word + 1);
    for (int round = 0; round < 2; ++round) mixed = (mixed ^ (mixed >> 32U)) * kOddMultiplier;
    sum += mixed ^ (mixed >> 32U);
  }
  return sum;
}

template <typename T, typename Runner>
void dispatch_operation(const Job& job, const Runner& runner) {
  switch (job.operation) {
    case Operation::kPack:
      return runner.template run<Operation::kPack, T>(job);
    case Operation::kUnpack:
      return runner.template run<Operation::kUnpack, T>(job);
    case Operation::kSelect:
      return runner.template run<Operation::kSelect, T>(job);
    case Operation::kScale:
      return runner.template run<Operation::kScale, T>(job);
    case Operation::kHash:
      return runner.hash(job);
  }
}

/// Calls `runner.run<operation, T>(job)` or `runner.hash(job)`. The 16-bit types are CUDA's on a GPU and PyTorch's on
/// the host.
template <typename Half, typename BFloat16, typename Runner>
void dispatch(const Job& job, const Runner& runner) {
  switch (job.element) {
    case Element::kByte:
      return dispatch_operation<uint8_t>(job, runner);
    case Element::kHalf:
      return dispatch_operation<Half>(job, runner);
    case Element::kBFloat16:
      return dispatch_operation<BFloat16>(job, runner);
    case Element::kFloat:
      return dispatch_operation<float>(job, runner);
    case Element::kDouble:
      return dispatch_operation<double>(job, runner);
  }
}

}  // namespace slimgrad::detail::cuda
