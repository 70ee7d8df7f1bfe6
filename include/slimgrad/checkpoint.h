// Activation checkpointing: keep a function's inputs, and run it again when backward needs what it saved.
#pragma once

#include <ATen/core/Tensor.h>
#include <slimgrad/detail/checkpointed_call.h>
#include <slimgrad/layer_function.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

namespace slimgrad {

/// What `checkpoint` returns. Copies share the function, and so does each graph that a call has built.
template <typename F>
class Checkpointed {
 public:
  Checkpointed(F function, bool reentrant)
      : function_(std::make_shared<F>(std::move(function))), reentrant_(reentrant) {}

  template <typename... Args>
    requires detail::PointsToModule<F, Args...> || std::invocable<F&, Args...>
  auto operator()(Args&&... args) const {
    return detail::call_checkpointed(function_, reentrant_, std::forward<Args>(args)...);
  }

 private:
  std::shared_ptr<F> function_;
  bool reentrant_;
};

/// Returns a callable that does what `function` (a callable or a module) does, but keeps only its arguments for
/// backward, which runs it again. Arguments and results may be tensors, standard containers of them, and other values.
///
/// The second run sees the first run's random numbers, autocast state and buffers, and leaves no trace in them. If it
/// differs from the first, backward throws. What `function` captures by reference must live until backward is over.
///
/// With `reentrant`, only the arguments get gradients, and captured parameters don't.
template <typename F>
Checkpointed<F> checkpoint(F function, bool reentrant = false) {
  return {std::move(function), reentrant};
}

/// Returns a function that applies `layers` in turn, as `segments` checkpoints of nearly equal length.
std::function<at::Tensor(const at::Tensor&)> checkpoint_sequential(const LayerList& layers, int64_t segments);

/// Whether this thread is in the second run of a checkpointed function.
bool is_recomputing();

}  // namespace slimgrad
