// Applying a function to every tensor inside a value.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>
#include <torch/data/example.h>
#include <torch/nn/utils/rnn.h>
#include <torch/ordered_dict.h>

#include <array>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace slimgrad::detail {

using TensorMap = c10::function_ref<at::Tensor(const at::Tensor&)>;

/// Looks inside tuples, lists and dictionaries, and builds new ones.
c10::IValue map_ivalue_tensors(const c10::IValue& value, TensorMap map);

/// Specialised for each type that can hold tensors, with `static T apply(T value, TensorMap map)`.
template <typename T>
struct TensorMapper {};

template <typename T>
concept HoldsTensors = requires { &TensorMapper<std::remove_cvref_t<T>>::apply; };

/// A copy of `value` with `map(tensor)` in place of each defined tensor. A value that holds none is forwarded as it is.
template <typename T>
decltype(auto) map_tensors(T&& value, [[maybe_unused]] TensorMap map) {
  if constexpr (HoldsTensors<T>) {
    return TensorMapper<std::remove_cvref_t<T>>::apply(std::forward<T>(value), map);
  } else {
    return std::forward<T>(value);
  }
}

template <typename T>
void map_tensors_in_place(T& value, [[maybe_unused]] TensorMap map) {
  if constexpr (HoldsTensors<T>) value = map_tensors(std::move(value), map);
}

template <>
struct TensorMapper<at::Tensor> {
  static at::Tensor apply(const at::Tensor& value, TensorMap map) { return value.defined() ? map(value) : value; }
};

template <>
struct TensorMapper<c10::IValue> {
  static c10::IValue apply(const c10::IValue& value, TensorMap map) { return map_ivalue_tensors(value, map); }
};

/// A view can't own the new tensors. The vector converts back to one.
template <>
struct TensorMapper<at::TensorList> {
  static std::vector<at::Tensor> apply(at::TensorList value, TensorMap map) {
    std::vector<at::Tensor> tensors = value.vec();
    for (at::Tensor& tensor : tensors) map_tensors_in_place(tensor, map);
    return tensors;
  }
};

template <HoldsTensors T>
struct TensorMapper<std::optional<T>> {
  static std::optional<T> apply(std::optional<T> value, TensorMap map) {
    if (value) map_tensors_in_place(*value, map);
    return value;
  }
};

/// Tuples, pairs and arrays.
template <typename T>
  requires requires { std::tuple_size<T>::value; }
struct TensorMapper<T> {
  static T apply(T value, TensorMap map) {
    std::apply([&](auto&... items) { (map_tensors_in_place(items, map), ...); }, value);
    return value;
  }
};

/// The standard sequences.
template <template <typename...> typename Sequence, HoldsTensors T>
struct TensorMapper<Sequence<T, std::allocator<T>>> {
  static auto apply(Sequence<T, std::allocator<T>> value, TensorMap map) {
    for (T& item : value) map_tensors_in_place(item, map);
    return value;
  }
};

/// The standard maps.
template <typename T>
  requires HoldsTensors<typename T::mapped_type> && requires { typename T::allocator_type; }
struct TensorMapper<T> {
  static T apply(T value, TensorMap map) {
    for (auto& entry : value) map_tensors_in_place(entry.second, map);
    return value;
  }
};

template <typename Key, HoldsTensors T>
struct TensorMapper<torch::OrderedDict<Key, T>> {
  static auto apply(torch::OrderedDict<Key, T> value, TensorMap map) {
    for (auto& entry : value) map_tensors_in_place(entry.value(), map);
    return value;
  }
};

template <HoldsTensors T>
struct TensorMapper<c10::List<T>> {
  static c10::List<T> apply(const c10::List<T>& value, TensorMap map) {
    return map_ivalue_tensors(value, map).template to<c10::List<T>>();
  }
};

template <typename Key, HoldsTensors T>
struct TensorMapper<c10::Dict<Key, T>> {
  static c10::Dict<Key, T> apply(const c10::Dict<Key, T>& value, TensorMap map) {
    return map_ivalue_tensors(value, map).template to<c10::Dict<Key, T>>();
  }
};

template <typename Data, typename Target>
struct TensorMapper<torch::data::Example<Data, Target>> {
  static auto apply(torch::data::Example<Data, Target> value, TensorMap map) {
    map_tensors_in_place(value.data, map);
    if constexpr (requires { value.target; }) map_tensors_in_place(value.target, map);
    return value;
  }
};

/// The indices follow the data, and the batch sizes must stay on the CPU.
template <>
struct TensorMapper<torch::nn::utils::rnn::PackedSequence> {
  static auto apply(const torch::nn::utils::rnn::PackedSequence& value, TensorMap map) {
    const at::Tensor data = map(value.data());
    const auto follow = [&](const at::Tensor& index) { return index.defined() ? index.to(data.device()) : index; };
    return torch::nn::utils::rnn::PackedSequence(data, value.batch_sizes(), follow(value.sorted_indices()),
                                                 follow(value.unsorted_indices()));
  }
};

}  // namespace slimgrad::detail
