#include "torch/forward_state.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/forward_grad.h>

namespace slimgrad::detail {
namespace {

struct AttentionFlag {
  bool (at::Context::*get)() const;
  void (at::Context::*set)(bool);
};

constexpr std::array<AttentionFlag, 4> kAttentionFlags{{
    {&at::Context::userEnabledFlashSDP, &at::Context::setSDPUseFlash},
    {&at::Context::userEnabledMemEfficientSDP, &at::Context::setSDPUseMemEfficient},
    {&at::Context::userEnabledMathSDP, &at::Context::setSDPUseMath},
    {&at::Context::userEnabledCuDNNSDP, &at::Context::setSDPUseCuDNN},
}};

constexpr c10::DispatchKeySet kDispatchModeKeys({c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot});

}  // namespace

bool is_transformed() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool is_traced() {
  using Key = c10::impl::TorchDispatchModeKey;
  using Modes = c10::impl::TorchDispatchModeTLS;
  return at::SavedTensorDefaultHooks::get_tls_state().is_tracing || Modes::get_mode(Key::FAKE) ||
         Modes::get_mode(Key::PROXY) || Modes::get_mode(Key::FUNCTIONAL);
}

bool autocast_caches_cast_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat || !tensor.requires_grad() || !tensor.is_leaf() || tensor.is_view()) {
    return false;
  }
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting() > 0 && at::autocast::is_autocast_cache_enabled();
}

bool has_dual_level() {
  return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

ForwardState::Choices::Choices()
    : autocast_cache(at::autocast::is_autocast_cache_enabled()),
      function_modes(at::impl::PythonTorchFunctionTLS::get_state()) {
  for (size_t i = 0; i < autocast_dtypes.size(); ++i) {
    autocast_dtypes[i] = at::autocast::get_autocast_dtype(static_cast<c10::DeviceType>(i));
  }
  for (size_t i = 0; i < kAttentionFlags.size(); ++i) {
    attention_kernels[i] = (at::globalContext().*kAttentionFlags[i].get)();
  }
}

void ForwardState::Choices::install() const {
  at::autocast::set_autocast_cache_enabled(autocast_cache);
  at::impl::PythonTorchFunctionTLS::set_state(function_modes);
  for (size_t i = 0; i < autocast_dtypes.size(); ++i) {
    at::autocast::set_autocast_dtype(static_cast<c10::DeviceType>(i), autocast_dtypes[i]);
  }
  at::Context& context = at::globalContext();  // the whole process's, so only what differs is touched
  for (size_t i = 0; i < kAttentionFlags.size(); ++i) {
    const auto [get, set] = kAttentionFlags[i];
    if ((context.*get)() != attention_kernels[i]) (context.*set)(attention_kernels[i]);
  }
}

ForwardState::Guard::Guard(const ForwardState& state)
    : included_before_(c10::impl::tls_local_dispatch_key_set().included_),
      kernels_(state.kernels_),
      keys_(c10::default_included_set | (included_before_ & kDispatchModeKeys),
            c10::impl::tls_local_dispatch_key_set().excluded_) {
  state.choices_.install();
  at::autocast::increment_nesting();
}

ForwardState::Guard::~Guard() {
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  choices_before_.install();
}

}  // namespace slimgrad::detail
