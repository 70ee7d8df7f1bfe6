#include "scope/tuned_kernels.h"

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include "rules/allocation_estimate.h"
#include "torch/graph.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kMostTriedCalls = 8192;  // a little less than PyTorch remembers

/// For this thread's calls: whether backward's thread agreed.
ska::flat_hash_map<size_t, bool>& tried_calls() {
  thread_local ska::flat_hash_map<size_t, bool> calls;
  return calls;
}

// All that PyTorch tells its algorithms apart by.
size_t hash_of_convolution(const c10::OperatorHandle& op, Arguments arguments, c10::Device device) {
  constexpr uintptr_t kAlignment = 32;
  const at::Context& context = at::globalContext();
  size_t hash = c10::get_hash(hash_of_call(&op.operator_name(), arguments), device.index(), context.userEnabledCuDNN(),
                              context.deterministicCuDNN() || context.deterministicAlgorithms(),
                              context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV));
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    hash = c10::hash_combine(hash, reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment);
  });
  return hash;
}

}  // namespace

TunedCall::TunedCall(const c10::OperatorHandle& op, Arguments arguments, c10::Device device,
                     const std::weak_ptr<WriteListener>& trusting)
    : call_(hash_of_convolution(op, arguments, device)) {
  if (tried_calls().count(call_) > 0) return;
  const KernelState state = KernelState::current(device.type());
  const OwnOperatorsGuard own;
  torch::jit::Stack stack = replace_tensors(arguments, [](const at::Tensor& tensor) { return tensor.tensor_data(); });
  try {
    // All algorithms agree on zeros, as in a layer that is initialised with them.
    if (!stack[0].toTensor().any().item<bool>() || !stack[1].toTensor().any().item<bool>()) return;
    run_on_backward_thread(device, [&] {
      const KernelState::Guard as_in_forward(state, /*sets_process=*/false);
      const TrustedAccessGuard trusted(trusting);
      op.callBoxed(stack);
      on_backward_thread_.emplace(std::exchange(stack, {})[0].toTensor());
    });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the real call gives the error, if it has one too
  }
}

std::string_view TunedCall::not_replayable_reason(const at::Tensor& result) {
  auto& calls = tried_calls();
  if (on_backward_thread_) {
    if (calls.size() >= kMostTriedCalls) calls.clear();
    calls[call_] = *on_backward_thread_ == Checksum(result);
  }
  const auto found = calls.find(call_);
  return found != calls.end() && found->second ? "" : "backward's thread may run it by another algorithm";
}

}  // namespace slimgrad::detail
