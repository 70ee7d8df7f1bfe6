// What autograd is doing on this thread.
#pragma once

#include <functional>

namespace slimgrad::detail {

/// Tells one run of autograd's engine from all others.
enum class BackwardId : int { kNone = -1 };

BackwardId current_backward();

inline bool is_in_backward() {
  return current_backward() != BackwardId::kNone;
}

/// Whether the running backward has `retain_graph=True`.
bool backward_keeps_graph();

/// Whether the running backward differentiates by chosen inputs alone, as `autograd.grad` does.
bool backward_has_chosen_inputs();

/// Tells the node that backward is running from all others that are alive. Null outside backward.
const void* running_node_id();

/// Calls `callback` when the running backward has succeeded, and destroys it before that returns. If it throws, so does
/// the backward.
void at_end_of_backward(std::function<void()> callback);

/// Where an operator that is called now would find itself. See Note [Where a scope listens].
enum class ThreadMode {
  kForward,      ///< Grad mode, outside any backward.
  kNoGrad,       ///< The same without grad mode, as in the forward of a custom function.
  kOtherHooks,   ///< A forward under someone's saved-tensor hooks, as in `torch.utils.checkpoint`.
  kCreateGraph,  ///< A backward with `create_graph=True`.
  kBackward,     ///< Any other backward, with the second runs of checkpoints in it.
  kTransformed,  ///< Inference mode, a tracer, a dispatch mode or a `torch.func` transform: kernels may not be reached.
};

ThreadMode thread_mode();

}  // namespace slimgrad::detail
