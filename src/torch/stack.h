// The tensors among boxed arguments or results, those inside lists included.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

namespace slimgrad::detail {

/// Visits the defined tensors in order.
template <typename Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) {
        if (element.isTensor() && element.toTensor().defined()) visit(element.toTensor());
      }
    }
  }
}

inline bool is_argument(const at::Tensor& tensor, c10::ArrayRef<c10::IValue> arguments) {
  bool found = false;
  for_each_tensor(arguments, [&](const at::Tensor& argument) { found = found || argument.is_same(tensor); });
  return found;
}

/// Appends `values` to `result`, with `replace(tensor)` in place of each tensor that `for_each_tensor` visits.
template <typename Replace, typename Values>
void append_replacing_tensors(c10::ArrayRef<c10::IValue> values, const Replace& replace, Values& result) {
  const auto is_defined = [](const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); };
  result.reserve(values.size());
  for (const c10::IValue& value : values) {
    if (is_defined(value)) {
      result.emplace_back(replace(value.toTensor()));
    } else if (value.isList() && std::any_of(value.toListRef().begin(), value.toListRef().end(), is_defined)) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const c10::IValue& element : value.toListRef()) {
        list.push_back(is_defined(element) ? c10::IValue(replace(element.toTensor())) : element);
      }
      result.emplace_back(std::move(list));
    } else {
      result.push_back(value);
    }
  }
}

template <typename Replace>
torch::jit::Stack replace_tensors(c10::ArrayRef<c10::IValue> values, const Replace& replace) {
  torch::jit::Stack result;
  append_replacing_tensors(values, replace, result);
  return result;
}

}  // namespace slimgrad::detail
