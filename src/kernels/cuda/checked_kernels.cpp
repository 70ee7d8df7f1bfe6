#include "kernels/cuda/checked_kernels.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/full.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/threshold_backward.h>

#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "kernels/bits.h"
#include "torch/intercept.h"

namespace slimgrad::detail::cuda {
namespace {

// More than one block of threads, and a last byte that isn't full.
constexpr int64_t kSampleCount = 2061;

std::optional<Element> element_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
    case at::kByte:
      return Element::kByte;
    case at::kHalf:
      return Element::kHalf;
    case at::kBFloat16:
      return Element::kBFloat16;
    case at::kFloat:
      return Element::kFloat;
    case at::kDouble:
      return Element::kDouble;
    default:
      return std::nullopt;
  }
}

// Every third value is an awkward one, each type's denormals among them. No generator is touched.
at::Tensor sample_values(int64_t count) {
  using Limits = std::numeric_limits<double>;
  constexpr std::array kAwkward{
      Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), 0.0, -0.0, 1e-7, -1e-7, 1e-39, -1e-39, 1e-310, 6e4};
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = i % 3 == 0 ? kAwkward[i / 3 % kAwkward.size()] : std::sin(1.7 * static_cast<double>(i));
  }
  return at::tensor(values, at::kDouble);
}

bool equal_but_for_nan_payloads(const at::Tensor& first, const at::Tensor& second) {
  const at::Tensor a = first.cpu();
  const at::Tensor b = second.cpu();
  const at::Tensor same_bytes = a.view(at::kByte).eq(b.view(at::kByte)).view({a.numel(), -1}).all(1);
  return same_bytes.logical_or(a.isnan().logical_and(b.isnan())).all().item<bool>();
}

}  // namespace

CheckedKernels::CheckedKernels(c10::Device device, std::unique_ptr<Launcher> launcher)
    : device_(device), launcher_(std::move(launcher)) {}

bool CheckedKernels::serve(at::ScalarType dtype) {
  if (!element_of(dtype)) return false;
  // Other threads don't wait for the check: the ATen forms give them the same bits.
  State unchecked = State::kUnchecked;
  if (state_ == unchecked && state_.compare_exchange_strong(unchecked, State::kChecking)) check();
  return state_ == State::kTrusted;
}

bool CheckedKernels::run(Operation operation, const at::Tensor& x, const at::Tensor& bits, const at::Tensor& result,
                         double scale) {
  const char* const error = launch(operation, x, bits, result, scale);
  if (error != nullptr) step_aside(c10::str("a launch failed: ", error));
  return error == nullptr;
}

const char* CheckedKernels::launch(Operation operation, const at::Tensor& x, const at::Tensor& bits,
                                   const at::Tensor& result, double scale) {
  const at::Tensor& elements = x.defined() ? x : result;
  if (elements.numel() == 0) return nullptr;
  return launcher_->launch({.operation = operation,
                            .element = *element_of(elements.scalar_type()),
                            .count = elements.numel(),
                            .x = x.defined() ? x.const_data_ptr() : nullptr,
                            .bits = bits.defined() ? bits.const_data_ptr<uint8_t>() : nullptr,
                            .result = result.mutable_data_ptr(),
                            .scale = scale});
}

void CheckedKernels::check() {
  const KernelGuard guard;
  try {
    if (!launcher_->may_wait()) {
      state_ = State::kUnchecked;
      return;
    }
    for (const at::ScalarType dtype : {at::kBool, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
      compare(dtype, /*offset=*/0);
      compare(dtype, /*offset=*/1);  // misaligned
    }
    compare_hash(/*offset=*/0);
    compare_hash(/*offset=*/1);
    state_ = State::kTrusted;
  } catch (const c10::OutOfMemoryError&) {
    state_ = State::kUnchecked;  // no fault of the kernels
  } catch (const c10::Error& error) {
    step_aside(error.what_without_backtrace());
  }
}

void CheckedKernels::compare(at::ScalarType dtype, int64_t offset) {
  const auto expect = [&](const char* name, Operation operation, const at::Tensor& x, const at::Tensor& bits,
                          const at::Tensor& expected, double scale = 1) {
    // Not empty: the allocator may hand back a block that holds the right answer already.
    const at::Tensor result = at::full({expected.numel()}, 1, expected.options());
    const char* const error = launch(operation, x, bits, result, scale);
    TORCH_CHECK(error == nullptr, "a launch failed: ", error);
    TORCH_CHECK(equal_but_for_nan_payloads(result, expected), name, " of ", dtype, " differs from PyTorch's");
  };

  const at::Tensor x = sample_values(offset + kSampleCount).to(dtype).to(device_).narrow(0, offset, kSampleCount);
  const at::Tensor bits = pack_positive_aten(x);
  expect("packing", Operation::kPack, x, {}, bits);
  expect("unpacking", Operation::kUnpack, {}, bits, unpack_bits_aten(bits, kSampleCount, dtype));
  if (dtype == at::kBool) return;

  // Another mask, so that each awkward value meets both a zero and a one.
  constexpr double kScale = 1 / 0.87;
  const at::Tensor mask = x.roll(1).gt(0);
  const at::Tensor mask_bits = pack_positive_aten(mask);
  expect("ReLU's backward", Operation::kSelect, x, mask_bits, at::threshold_backward(x, mask.to(dtype), 0));
  expect("dropout's backward", Operation::kScale, x, mask_bits, at::native_dropout_backward(x, mask, kScale), kScale);
}

void CheckedKernels::compare_hash(int64_t offset) {
  const at::Tensor values = sample_values(kSampleCount).view(at::kByte).slice(0, 0, -3);
  const at::Tensor on_host = values.slice(0, offset);
  const at::Tensor result = at::full({}, 0, at::device(device_).dtype(at::kLong));
  const char* const error = launch(Operation::kHash, values.to(device_).slice(0, offset), {}, result, 1);
  TORCH_CHECK(error == nullptr, "a launch failed: ", error);
  const uint64_t expected = hash_share({.count = on_host.numel(), .x = on_host.const_data_ptr()}, 0, 1);
  TORCH_CHECK(static_cast<uint64_t>(result.item<int64_t>()) == expected, "its hash differs from the host's");
}

void CheckedKernels::step_aside(const std::string& reason) {
  if (state_.exchange(State::kSetAside) == State::kSetAside) return;
  TORCH_WARN("slimgrad: its CUDA kernels are not used on ", device_, ", because ", reason,
             ". PyTorch's operators take their place, with the same results. To do without this warning, build "
             "with -DSLIMGRAD_CUDA=OFF, or with an nvcc that suits this GPU and its driver.");
}

}  // namespace slimgrad::detail::cuda
