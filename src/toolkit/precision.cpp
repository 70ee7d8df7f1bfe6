#include "slimgrad/precision.h"

#include <ATen/autocast_mode.h>

namespace slimgrad {
namespace {

// PyTorch refuses to promote types of one byte. Any wider type can stand for them.
at::ScalarType common_floating_type(at::ScalarType a, at::ScalarType b) {
  if (a == b) return a;
  const bool narrow_a = c10::elementSize(a) == 1;
  const bool narrow_b = c10::elementSize(b) == 1;
  if (narrow_a && narrow_b) return at::kBFloat16;
  if (narrow_a || narrow_b) return narrow_a ? b : a;
  return c10::promoteTypes(a, b);
}

}  // namespace

AutocastGuard::AutocastGuard(at::DeviceType device_type, std::optional<at::ScalarType> dtype, bool enabled,
                             std::optional<bool> cache_enabled)
    : device_type_(device_type) {
  TORCH_CHECK_VALUE(at::autocast::is_autocast_available(device_type), "slimgrad::AutocastGuard: the device type ",
                    device_type, " has no mixed precision. Pass one that has, such as at::kCPU or at::kCUDA.");
  TORCH_CHECK_VALUE(!enabled || !dtype || dtype == at::kHalf || dtype == at::kBFloat16,
                    "slimgrad::AutocastGuard: can't autocast to ", *dtype,
                    ". Pass at::kBFloat16 or at::kHalf, or enabled = false for full precision.");
  outer_ = {at::autocast::get_autocast_dtype(device_type), at::autocast::is_autocast_enabled(device_type),
            at::autocast::is_autocast_cache_enabled()};
  switch_to({dtype.value_or(outer_.dtype), enabled, cache_enabled.value_or(outer_.cache_enabled)});
  at::autocast::increment_nesting();
}

AutocastGuard::~AutocastGuard() {
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  switch_to(outer_);
}

void AutocastGuard::switch_to(const State& state) const {
  // The cache is keyed by the weight alone, so it would hand out casts to the other type.
  if (state.dtype != at::autocast::get_autocast_dtype(device_type_)) at::autocast::clear_cache();
  at::autocast::set_autocast_dtype(device_type_, state.dtype);
  at::autocast::set_autocast_enabled(device_type_, state.enabled);
  at::autocast::set_autocast_cache_enabled(state.cache_enabled);
}

namespace detail {

Promotion::Promotion(at::ScalarType min_dtype) : min_dtype_(min_dtype) {
  TORCH_CHECK_VALUE(c10::isFloatingType(min_dtype), "slimgrad::promote_dtype: min_dtype is ", min_dtype,
                    ". Pass a floating-point type, such as at::kFloat.");
}

at::Tensor Promotion::raise(const at::Tensor& argument) {
  if (!argument.is_floating_point()) return argument;
  const at::ScalarType dtype = argument.scalar_type();
  common_dtype_ = common_floating_type(common_dtype_.value_or(dtype), dtype);
  return argument.to(common_floating_type(dtype, min_dtype_));
}

at::Tensor Promotion::restore(const at::Tensor& result) const {
  return common_dtype_ && result.is_floating_point() ? result.to(*common_dtype_) : result;
}

}  // namespace detail
}  // namespace slimgrad
