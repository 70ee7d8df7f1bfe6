#include "torch/observed_call.h"

namespace slimgrad::detail {

c10::ArrayRef<const c10::IValue> private_inputs(const at::RecordFunction& call);

// An explicit instantiation may name a private member.
template <auto kInputs>
struct InputsReader {
  friend c10::ArrayRef<const c10::IValue> private_inputs(const at::RecordFunction& call) { return call.*kInputs; }
};

template struct InputsReader<&at::RecordFunction::inputs_>;

c10::ArrayRef<c10::IValue> arguments_of(const at::RecordFunction& call) {
  const auto inputs = private_inputs(call);
  return c10::makeArrayRef(inputs.data(), inputs.size());
}

}  // namespace slimgrad::detail
