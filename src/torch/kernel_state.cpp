#include "torch/kernel_state.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <limits>

#include "torch/intercept.h"
#include "torch/saved_tensor_hook.h"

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

}  // namespace

bool is_plain_forward() {
  constexpr auto kOrdinary = c10::default_included_set | c10::DispatchKeySet(kInterceptKey);
  return c10::GradMode::is_enabled() &&
         (c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & ~kOrdinary.raw_repr()) == 0 &&
         torch::autograd::get_current_graph_task_id() == -1 && saved_tensor_hooks_allowed() && !has_saved_tensor_hook();
}

KernelState KernelState::current(c10::DeviceType device) {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  KernelState state;
  state.device_ = device;
  state.included_ = keys.included_.remove(kInterceptKey);
  state.excluded_ = keys.excluded_;
  state.settings_ = Settings::current(device);
  return state;
}

KernelState::Settings KernelState::Settings::current(c10::DeviceType device) {
  const at::Context& context = at::globalContext();
  Settings settings{
      .threads = at::get_num_threads(),
      .flush_denormals = flushes_denormals(),
      .default_dtype = c10::get_default_dtype_as_scalartype(),
      .autocast_dtype = at::autocast::get_autocast_dtype(device),
      .deterministic = context.deterministicAlgorithms(),
      .reductions = {context.allowFP16ReductionCuBLAS(), context.allowBF16ReductionCuBLAS()},
  };
  for (size_t i = 0; i < kContextFlags.size(); ++i) settings.flags[i] = (context.*kContextFlags[i].get)();
  for (size_t i = 0; i < kPrecisionOps.size(); ++i) {
    settings.precisions[i] = context.float32Precision(precision_backend(device), kPrecisionOps[i]);
  }
  return settings;
}

// Most settings belong to the whole process, so only those that differ are touched.
void KernelState::Settings::replace(const Settings& old, c10::DeviceType device) const {
  at::Context& context = at::globalContext();
  if (threads != old.threads) at::set_num_threads(threads);
  if (flush_denormals != old.flush_denormals) at::Context::setFlushDenormal(flush_denormals);
  if (default_dtype != old.default_dtype) c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  if (autocast_dtype != old.autocast_dtype) at::autocast::set_autocast_dtype(device, autocast_dtype);
  if (deterministic != old.deterministic) {
    context.setDeterministicAlgorithms(deterministic, context.deterministicAlgorithmsWarnOnly());
  }
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i] != old.flags[i]) (context.*kContextFlags[i].set)(flags[i]);
  }
  for (size_t i = 0; i < precisions.size(); ++i) {
    if (precisions[i] != old.precisions[i]) {
      context.setFloat32Precision(precision_backend(device), kPrecisionOps[i], precisions[i]);
    }
  }
  if (reductions[0] != old.reductions[0]) set_reduction(reductions[0], &at::Context::setAllowFP16ReductionCuBLAS);
  if (reductions[1] != old.reductions[1]) set_reduction(reductions[1], &at::Context::setAllowBF16ReductionCuBLAS);
}

KernelState::Guard::Guard(const KernelState& state)
    : state_(state),
      before_(Settings::current(state.device_)),
      autograd_before_(c10::AutogradState::get_tls_state()),
      keys_(state.included_, state.excluded_) {
  state_.settings_.replace(before_, state_.device_);
  // Some kernels compute more, or otherwise, in grad mode. No graph is built: a replay's inputs need no gradient.
  c10::AutogradState::get_tls_state().set_grad_mode(true);
  c10::AutogradState::get_tls_state().set_inference_mode(false);
}

KernelState::Guard::~Guard() {
  c10::AutogradState::set_tls_state(autograd_before_);
  before_.replace(state_.settings_, state_.device_);
}

}  // namespace slimgrad::detail
