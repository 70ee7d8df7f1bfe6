#include "torch/autograd_state.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <memory>
#include <utility>

#include "torch/intercept.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

BackwardId current_backward() {
  return BackwardId{torch::autograd::get_current_graph_task_id()};
}

bool backward_keeps_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

bool backward_has_chosen_inputs() {
  const auto* const chosen = torch::autograd::get_current_graph_task_exec_info();
  return chosen != nullptr && !chosen->empty();
}

const void* running_node_id() {
  return torch::autograd::get_current_node().get();
}

void at_end_of_backward(std::function<void()> callback) {
  // The engine keeps its callbacks, and an accelerator's thread may destroy them after backward has returned: during
  // the next step, whose meter would count the freed memory as room, or while Python shuts down.
  torch::autograd::Engine::get_default_engine().queue_callback(
      [owner = std::make_shared<std::function<void()>>(std::move(callback))] { std::exchange(*owner, nullptr)(); });
}

ThreadMode thread_mode() {
  constexpr auto kOrdinary = c10::default_included_set | c10::DispatchKeySet(kInterceptKey);
  if ((c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & ~kOrdinary.raw_repr()) != 0 ||
      c10::InferenceMode::is_enabled() || !saved_tensor_hooks_allowed()) {
    return ThreadMode::kTransformed;
  }
  const bool has_hook = has_saved_tensor_hook();
  if (is_in_backward()) {
    // A reentrant checkpoint turns grad mode on for its second run, in a backward that keeps no graph.
    const bool creates_graph = c10::GradMode::is_enabled() && backward_keeps_graph() && !has_hook;
    return creates_graph ? ThreadMode::kCreateGraph : ThreadMode::kBackward;
  }
  if (!c10::GradMode::is_enabled()) return ThreadMode::kNoGrad;
  return has_hook ? ThreadMode::kOtherHooks : ThreadMode::kForward;
}

}  // namespace slimgrad::detail
