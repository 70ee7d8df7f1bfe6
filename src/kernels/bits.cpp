#include "kernels/bits.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/le.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/relu.h>

#include <algorithm>

#include "kernels/cpu/loops.h"
#include "kernels/cuda/devices.h"
#include "torch/parallel.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

int64_t bytes_for_bits(int64_t count) {
  return (count + 7) / 8;
}

bool is_dense_in_memory(const at::Tensor& x) {
  return x.is_non_overlapping_and_dense() && !x.is_neg() && !x._is_zerotensor();
}

bool is_dense_on_cpu(const at::Tensor& x) {
  return x.is_cpu() && is_dense_in_memory(x);
}

bool is_laid_out_as(const at::Tensor& x, const Geometry& geometry) {
  if (!is_dense_in_memory(x) || !is_kernel_type(x.scalar_type()) || !x.sizes().equals(geometry.sizes)) return false;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (x.stride(d) != geometry.strides[d] && !(x.size(d) == 1 && x.is_contiguous())) return false;
  }
  return true;
}

void check_bits(const at::Tensor& bits, int64_t count) {
  TORCH_CHECK(bits.scalar_type() == at::kByte && bits.is_contiguous() && bits.numel() >= bytes_for_bits(count),
              "slimgrad: ", count, " bits need ", bytes_for_bits(count), " contiguous bytes, but got ", bits.toString(),
              bits.sizes(), ". A saved-tensor hook must give back what it was given.");
}

at::Tensor empty_bits(const at::Tensor& x) {
  return at::empty({bytes_for_bits(x.numel())}, x.options().dtype(at::kByte));
}

// What ATen's elementwise operators allocate for a dense input. It shows in the strides of dimensions of size 1.
at::Tensor empty_result(const at::Tensor& x) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    if (x.is_contiguous(format)) return at::empty(x.sizes(), x.options(), format);
  }
  return Geometry::of(x).empty();
}

// Calls `body(first, count)` on pieces that share no cache line of bits.
template <typename Body>
void for_bit_pieces(int64_t count, const Body& body) {
  constexpr int64_t kLineBits = 512;
  constexpr int64_t kLinesPerThread = 64;
  parallel_for((count + kLineBits - 1) / kLineBits, kLinesPerThread, [&](int64_t begin, int64_t end) {
    body(begin * kLineBits, std::min(end * kLineBits, count) - begin * kLineBits);
  });
}

template <typename T>
at::Tensor pack_positive_cpu(const at::Tensor& x) {
  at::Tensor bits = empty_bits(x);
  const auto* in = static_cast<const T*>(x.const_data_ptr());
  auto* out = bits.mutable_data_ptr<uint8_t>();
  for_bit_pieces(x.numel(), [&](int64_t i, int64_t n) { cpu::loops<T>().pack_positive(in + i, out + i / 8, n); });
  return bits;
}

// A kernel reads raw memory, which only a plain tensor is sure to have.
cuda::CheckedKernels* cuda_kernels_for(const at::Tensor& x, at::ScalarType dtype) {
  cuda::CheckedKernels* const kernels = cuda::kernels_for(x.device(), dtype);
  return kernels != nullptr && is_plain(x) && is_dense_in_memory(x) ? kernels : nullptr;
}

cuda::CheckedKernels* cuda_kernels_for_backward(const at::Tensor& grad, const at::Tensor& bits,
                                                const Geometry& geometry) {
  check_bits(bits, geometry.numel());
  if (bits.device() != grad.device() || !is_laid_out_as(grad, geometry)) return nullptr;
  return cuda_kernels_for(bits, grad.scalar_type());
}

at::Tensor bit_numbers(const at::Tensor& like) {
  return at::arange(8, like.options().dtype(at::kByte));
}

}  // namespace

at::Tensor pack_positive(const at::Tensor& x) {
  if (auto* const kernels = cuda_kernels_for(x, x.scalar_type())) {
    at::Tensor bits = empty_bits(x);
    if (kernels->run(cuda::Operation::kPack, x, {}, bits)) return bits;
  }
  if (!is_dense_on_cpu(x)) return pack_positive_aten(x);
  if (x.scalar_type() == at::kByte || x.scalar_type() == at::kBool) return pack_positive_cpu<uint8_t>(x);
  if (!is_kernel_type(x.scalar_type())) return pack_positive_aten(x);
  return SLIMGRAD_DISPATCH(x.scalar_type(), [&] { return pack_positive_cpu<scalar_t>(x); });
}

at::Tensor pack_positive_aten(const at::Tensor& x) {
  const at::Tensor flags = at::ones({bytes_for_bits(x.numel()), 8}, x.options().dtype(at::kBool));
  at::Tensor in_order = flags.as_strided(x.sizes(), Geometry::dense(x).strides);
  at::le_out(in_order, x.detach(), 0);
  return flags.logical_not_().view(at::kByte).bitwise_left_shift_(bit_numbers(x)).sum(1, false, at::kByte);
}

at::Tensor unpack_bits(const at::Tensor& bits, int64_t count, at::ScalarType dtype) {
  return unpack_bits(bits, {{count}, {1}, bits.options().dtype(dtype)});
}

at::Tensor unpack_bits(const at::Tensor& bits, const Geometry& geometry) {
  const int64_t count = geometry.numel();
  check_bits(bits, count);
  if (auto* const kernels = cuda_kernels_for(bits, geometry.dtype());
      kernels && geometry.options.device() == bits.device()) {
    at::Tensor result = geometry.empty();
    if (kernels->run(cuda::Operation::kUnpack, {}, bits, result)) return result;
  }
  if (!bits.is_cpu() || !is_kernel_type(geometry.dtype())) {
    return unpack_bits_aten(bits, count, geometry.dtype()).as_strided(geometry.sizes, geometry.strides);
  }
  at::Tensor result = geometry.empty();
  SLIMGRAD_DISPATCH(geometry.dtype(), [&] {
    const auto* in = bits.const_data_ptr<uint8_t>();
    auto* out = result.mutable_data_ptr<scalar_t>();
    for_bit_pieces(count, [&](int64_t i, int64_t n) { cpu::loops<scalar_t>().unpack(in + i / 8, 1, out + i, n); });
  });
  return result;
}

at::Tensor unpack_bits_aten(const at::Tensor& bits, int64_t count, at::ScalarType dtype) {
  const at::Tensor flags = bits.view({bits.numel(), 1}).bitwise_right_shift(bit_numbers(bits)).bitwise_and_(1);
  return flags.flatten().narrow(0, 0, count).to(dtype);
}

std::pair<at::Tensor, at::Tensor> relu_and_pack(const at::Tensor& x, bool in_place) {
  // Whether ATen's ReLU keeps the sign of minus zero depends on the instruction set. On AVX it does, as ours does.
  if (!is_dense_on_cpu(x) || !is_kernel_type(x.scalar_type()) || cpu::simd_level() == cpu::Simd::kPortable) {
    const at::Tensor result = in_place ? x.relu_() : at::relu(x);
    return {result, pack_positive(result)};
  }
  const at::Tensor result = in_place ? x : empty_result(x);
  const at::Tensor bits = empty_bits(x);
  SLIMGRAD_DISPATCH(x.scalar_type(), [&] {
    auto* out = result.mutable_data_ptr<scalar_t>();  // first: writing to a copy-on-write tensor moves it
    const auto* in = x.const_data_ptr<scalar_t>();
    auto* mask = bits.mutable_data_ptr<uint8_t>();
    for_bit_pieces(x.numel(),
                   [&](int64_t i, int64_t n) { cpu::loops<scalar_t>().relu(in + i, out + i, mask + i / 8, n); });
  });
  return {result, bits};
}

bool lines_up(const at::Tensor& x, const Geometry& geometry) {
  return x.is_cpu() && x.scalar_type() == geometry.dtype() && is_laid_out_as(x, geometry);
}

at::Tensor select_by_bits(const at::Tensor& x, const at::Tensor& bits) {
  check_bits(bits, x.numel());
  at::Tensor result = empty_result(x);
  SLIMGRAD_DISPATCH(x.scalar_type(), [&] {
    auto* out = result.mutable_data_ptr<scalar_t>();
    const auto* in = x.const_data_ptr<scalar_t>();
    const auto* mask = bits.const_data_ptr<uint8_t>();
    for_bit_pieces(x.numel(),
                   [&](int64_t i, int64_t n) { cpu::loops<scalar_t>().select(in + i, mask + i / 8, out + i, n); });
  });
  return result;
}

at::Tensor multiply_by_bits(const at::Tensor& x, const at::Tensor& bits, double factor, bool in_place) {
  check_bits(bits, x.numel());
  at::Tensor result = in_place ? x : empty_result(x);
  SLIMGRAD_DISPATCH(x.scalar_type(), [&] {
    auto* out = result.mutable_data_ptr<scalar_t>();
    const auto* in = x.const_data_ptr<scalar_t>();
    const auto* mask = bits.const_data_ptr<uint8_t>();
    for_bit_pieces(x.numel(), [&](int64_t i, int64_t n) {
      cpu::loops<scalar_t>().multiply(in + i, mask + i / 8, static_cast<scalar_t>(factor), out + i, n);
    });
  });
  return result;
}

at::Tensor relu_backward_cuda(const at::Tensor& grad, const at::Tensor& bits, const Geometry& geometry) {
  auto* const kernels = cuda_kernels_for_backward(grad, bits, geometry);
  if (kernels == nullptr || grad.scalar_type() != geometry.dtype()) return {};
  const at::Tensor result = empty_result(grad);
  return kernels->run(cuda::Operation::kSelect, grad, bits, result) ? result : at::Tensor();
}

at::Tensor dropout_backward_cuda(const at::Tensor& grad, const at::Tensor& bits, const Geometry& geometry,
                                 double scale) {
  auto* const kernels = cuda_kernels_for_backward(grad, bits, geometry);
  const at::MemoryFormat format = grad.suggest_memory_format();  // that of PyTorch's result
  if (kernels == nullptr || !grad.is_contiguous(format)) return {};
  const at::Tensor result = at::empty(grad.sizes(), grad.options(), format);
  return kernels->run(cuda::Operation::kScale, grad, bits, result, scale) ? result : at::Tensor();
}

}  // namespace slimgrad::detail
