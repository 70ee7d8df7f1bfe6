#include "slimgrad/detail/map_tensors.h"

#include <ATen/core/jit_type.h>

namespace slimgrad::detail {

c10::IValue map_ivalue_tensors(const c10::IValue& value, TensorMap map) {
  if (value.isTensor()) return map_tensors(value.toTensor(), map);
  if (value.isTuple()) {
    const auto& tuple = value.toTupleRef();
    auto items = map_tensors(tuple.elements().vec(), map);
    const auto type = tuple.type();
    return type->schema() ? c10::ivalue::Tuple::createNamed(std::move(items), type)
                          : c10::ivalue::Tuple::create(std::move(items));
  }
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, map_ivalue_tensors(list.get(i), map));
    return list;
  }
  if (value.isGenericDict()) {
    auto dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(map_ivalue_tensors(entry.value(), map));
    return dict;
  }
  return value;
}

}  // namespace slimgrad::detail
