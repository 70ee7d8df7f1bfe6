#include "torch/kernel_state.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

#include <limits>

#include "torch/intercept.h"

namespace slimgrad::detail {
namespace {

struct ContextFlag {
  bool (at::Context::*get)() const;
  void (at::Context::*set)(bool);
};

constexpr std::array<ContextFlag, 8> kContextFlags{{
    {&at::Context::userEnabledMkldnn, &at::Context::setUserEnabledMkldnn},
    {&at::Context::deterministicMkldnn, &at::Context::setDeterministicMkldnn},
    {&at::Context::userEnabledNNPACK, &at::Context::setUserEnabledNNPACK},
    {&at::Context::allowFP16ReductionCPU, &at::Context::setAllowFP16ReductionCPU},
    {&at::Context::userEnabledCuDNN, &at::Context::setUserEnabledCuDNN},
    {&at::Context::benchmarkCuDNN, &at::Context::setBenchmarkCuDNN},
    {&at::Context::deterministicCuDNN, &at::Context::setDeterministicCuDNN},
    {&at::Context::allowFP16AccumulationCuBLAS, &at::Context::setAllowFP16AccumulationCuBLAS},
}};
constexpr std::array<at::Float32Op, 2> kPrecisionOps{at::Float32Op::MATMUL, at::Float32Op::CONV};

at::Float32Backend precision_backend(c10::DeviceType device) {
  return device == c10::DeviceType::CUDA ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN;
}

// PyTorch has a setter and no getter. Comparing is fast, where arithmetic on a denormal can trap into microcode.
bool flushes_denormals() {
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  return smallest == 0.0F;
}

template <typename Setter>
void set_reduction(at::CuBLASReductionOption option, Setter set) {
  using Option = at::CuBLASReductionOption;
  (at::globalContext().*set)(option == Option::AllowReducedPrecisionWithSplitK,
                             option != Option::DisallowReducedPrecisionDisallowSplitK);
}

template <typename Context>
int depthwise_kernel_of(const Context& context) {
  if constexpr (requires { context.cudnnDepthwiseKernel(); }) return static_cast<int>(context.cudnnDepthwiseKernel());
  return 0;
}

template <typename Context>
void set_depthwise_kernel(Context& context, [[maybe_unused]] int kernel) {
  if constexpr (requires { context.cudnnDepthwiseKernel(); }) {
    context.setCuDNNDepthwiseKernel(static_cast<decltype(context.cudnnDepthwiseKernel())>(kernel));
  }
}

using PrecisionKey = std::pair<at::Float32Backend, at::Float32Op>;

std::array<PrecisionKey, 4> precision_keys(c10::DeviceType device) {
  using enum at::Float32Op;
  const at::Float32Backend backend = precision_backend(device);
  return {{{at::Float32Backend::GENERIC, ALL}, {backend, ALL}, {backend, MATMUL}, {backend, CONV}}};
}

}  // namespace

KernelState KernelState::current(c10::DeviceType device) {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  KernelState state;
  state.device_ = device;
  state.included_ = keys.included_.remove(kInterceptKey);
  state.excluded_ = keys.excluded_.remove(kInterceptKey);
  state.grad_mode_ = c10::GradMode::is_enabled();
  state.thread_ = ThreadSettings::current(device);
  state.process_ = ProcessSettings::current(device);
  return state;
}

KernelState::ThreadSettings KernelState::ThreadSettings::current(c10::DeviceType device) {
  return {at::get_num_threads(), flushes_denormals(), at::autocast::get_autocast_dtype(device)};
}

void KernelState::ThreadSettings::replace(const ThreadSettings& old, c10::DeviceType device) const {
  if (threads != old.threads) at::set_num_threads(threads);
  if (flush_denormals != old.flush_denormals) at::Context::setFlushDenormal(flush_denormals);
  if (autocast_dtype != old.autocast_dtype) at::autocast::set_autocast_dtype(device, autocast_dtype);
}

KernelState::ProcessSettings KernelState::ProcessSettings::current(c10::DeviceType device) {
  const at::Context& context = at::globalContext();
  ProcessSettings settings{
      .default_dtype = c10::get_default_dtype_as_scalartype(),
      .deterministic = context.deterministicAlgorithms(),
      .depthwise_kernel = depthwise_kernel_of(context),
      .reductions = {context.allowFP16ReductionCuBLAS(), context.allowBF16ReductionCuBLAS()},
  };
  for (size_t i = 0; i < kContextFlags.size(); ++i) settings.flags[i] = (context.*kContextFlags[i].get)();
  for (size_t i = 0; i < kPrecisionOps.size(); ++i) {
    settings.precisions[i] = context.float32Precision(precision_backend(device), kPrecisionOps[i]);
  }
  return settings;
}

void KernelState::ProcessSettings::replace(const ProcessSettings& old) const {
  at::Context& context = at::globalContext();
  if (default_dtype != old.default_dtype) c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  if (deterministic != old.deterministic) {
    context.setDeterministicAlgorithms(deterministic, context.deterministicAlgorithmsWarnOnly());
  }
  if (depthwise_kernel != old.depthwise_kernel) set_depthwise_kernel(context, depthwise_kernel);
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i] != old.flags[i]) (context.*kContextFlags[i].set)(flags[i]);
  }
  if (reductions[0] != old.reductions[0]) set_reduction(reductions[0], &at::Context::setAllowFP16ReductionCuBLAS);
  if (reductions[1] != old.reductions[1]) set_reduction(reductions[1], &at::Context::setAllowBF16ReductionCuBLAS);
}

KernelState::Guard::Guard(const KernelState& state, bool sets_process)
    : state_(state),
      thread_before_(ThreadSettings::current(state.device_)),
      autograd_before_(c10::AutogradState::get_tls_state()),
      keys_(state.included_, state.excluded_) {
  state_.thread_.replace(thread_before_, state_.device_);
  c10::AutogradState::get_tls_state().set_grad_mode(state_.grad_mode_);
  c10::AutogradState::get_tls_state().set_inference_mode(false);
  if (!sets_process) return;

  process_before_ = ProcessSettings::current(state_.device_);
  state_.process_.replace(*process_before_);
  if (state_.process_.precisions == process_before_->precisions) return;
  // The getter answers with the more general setting where a specific one defers to it. Clearing each level after it
  // has been read uncovers what the program stated for the next.
  at::Context& context = at::globalContext();
  const auto keys = precision_keys(state_.device_);
  precisions_before_.emplace();
  for (size_t i = 0; i < keys.size(); ++i) {
    (*precisions_before_)[i] = context.float32Precision(keys[i].first, keys[i].second);
    if (keys[i].second == at::Float32Op::ALL) {
      context.setFloat32Precision(keys[i].first, keys[i].second, at::Float32Precision::NONE);
    }
  }
  for (size_t i = 0; i < kPrecisionOps.size(); ++i) {
    context.setFloat32Precision(precision_backend(state_.device_), kPrecisionOps[i], state_.process_.precisions[i]);
  }
}

KernelState::Guard::~Guard() {
  if (precisions_before_) {
    at::Context& context = at::globalContext();
    const auto keys = precision_keys(state_.device_);
    for (size_t i = 0; i < keys.size(); ++i) {
      context.setFloat32Precision(keys[i].first, keys[i].second, (*precisions_before_)[i]);
    }
  }
  if (process_before_) process_before_->replace(state_.process_);
  c10::AutogradState::set_tls_state(autograd_before_);
  thread_before_.replace(state_.thread_, state_.device_);
}

}  // namespace slimgrad::detail
