// Takes a call apart into its tensors, which the library stores, and the rest, from which the call is made again.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>
#include <slimgrad/detail/map_tensors.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace slimgrad::detail {

/// Calls a function again, with these tensors in place of those of the first call.
using Rerun = std::function<void(const std::vector<at::Tensor>&)>;

/// Calls `first`, and drops what it saves for backward, which `again` recomputes from `inputs`.
void run_checkpointed(at::TensorList inputs, c10::function_ref<void()> first, Rerun again);

/// Lets the gradient of a call reach its explicit inputs and nothing else. Construct it just before the call.
class GradientFence {
 public:
  explicit GradientFence(at::TensorList inputs);
  ~GradientFence();

  /// Returns the call's `outputs`, with those detached that depend on no input.
  std::vector<at::Tensor> close(std::vector<at::Tensor> outputs);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The `segments + 1` indices at which the segments of a chain begin and end.
std::vector<int64_t> segment_bounds(int64_t layers, int64_t segments);

/// An empty tensor that marks the place of another.
const at::Tensor& argument_placeholder();

/// Holders too are called through `forward`: the `operator()` of a `torch::nn::Sequential` returns nothing.
template <typename F, typename... Args>
concept PointsToModule = requires(F& module, Args&&... args) { module->forward(std::forward<Args>(args)...); };

template <typename F, typename... Args>
auto call_function(F& function, Args&&... args) {
  if constexpr (PointsToModule<F, Args...>) {
    return function->forward(std::forward<Args>(args)...);
  } else {
    return std::invoke(function, std::forward<Args>(args)...);
  }
}

/// An argument in a form that outlives the call: a copy, or a reference to what can't be copied.
template <typename T>
auto owned_argument(T& value) {
  using Value = std::remove_cv_t<T>;
  if constexpr (std::same_as<Value, std::string_view>) {
    return std::string(value);
  } else if constexpr (requires { requires std::same_as<Value, c10::ArrayRef<typename Value::value_type>>; }) {
    return value.vec();
  } else if constexpr (std::copy_constructible<std::decay_t<T>>) {
    return std::decay_t<T>(value);
  } else {
    return std::ref(value);
  }
}

/// Passes a stored argument as an lvalue or an rvalue, as `Arg` was.
template <typename Arg, typename Stored>
decltype(auto) pass_like(Stored& stored) {
  if constexpr (std::same_as<Stored, std::reference_wrapper<std::remove_reference_t<Arg>>>) {
    return stored.get();
  } else if constexpr (std::is_lvalue_reference_v<Arg>) {
    return (stored);
  } else {
    return std::move(stored);
  }
}

/// Moves the tensors inside `value` out, and leaves placeholders.
template <typename T>
std::vector<at::Tensor> take_tensors(T& value) {
  std::vector<at::Tensor> tensors;
  map_tensors_in_place(value, [&](const at::Tensor& tensor) {
    tensors.push_back(tensor);
    return argument_placeholder();
  });
  return tensors;
}

template <typename T>
void put_tensors(T& value, const std::vector<at::Tensor>& tensors) {
  map_tensors_in_place(value, [&, next = size_t{0}](const at::Tensor&) mutable { return tensors[next++]; });
}

template <typename F, typename... Args>
auto call_checkpointed(const std::shared_ptr<F>& function, bool reentrant, Args&&... args) {
  static_assert(((std::is_lvalue_reference_v<Args> || std::copy_constructible<Args>) && ...),
                "slimgrad::checkpoint: the function runs twice, so a temporary argument must be copyable");
  const auto call = [&] { return call_function(*function, std::forward<Args>(args)...); };
  using Result = decltype(call());
  if (!c10::GradMode::is_enabled()) return call();

  std::tuple<decltype(owned_argument(args))...> skeleton(owned_argument(args)...);
  const std::vector<at::Tensor> inputs = take_tensors(skeleton);
  Rerun again = [function, skeleton = std::move(skeleton)](const std::vector<at::Tensor>& tensors) {
    auto arguments = skeleton;
    put_tensors(arguments, tensors);
    std::apply([&](auto&... stored) { call_function(*function, pass_like<Args>(stored)...); }, arguments);
  };

  std::optional<GradientFence> fence;
  if (reentrant) fence.emplace(inputs);
  if constexpr (std::is_void_v<Result>) {
    run_checkpointed(inputs, call, std::move(again));
    if (fence) fence->close({});
  } else {
    std::optional<Result> result;
    run_checkpointed(inputs, [&] { result.emplace(call()); }, std::move(again));
    if (fence) put_tensors(*result, fence->close(take_tensors(*result)));
    return Result(std::move(*result));
  }
}

}  // namespace slimgrad::detail
