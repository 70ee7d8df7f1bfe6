#include "tape/recipe.h"

#include <c10/core/DeviceGuard.h>

#include "tape/shortcuts.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

const at::Tensor& placeholder_tensor() {
  static const auto* const tensor = new at::Tensor(flat_view(allocate_storage(0, at::kCPU), at::kByte));
  return *tensor;
}

at::Generator generator_in(const c10::IValue& argument, c10::Device device) {
  return argument.isGenerator() && argument.toGenerator().defined() ? argument.toGenerator()
                                                                    : at::globalContext().defaultGenerator(device);
}

}  // namespace

RecordedCall::RecordedCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device,
                           std::shared_ptr<const KernelState> state)
    : op(op),
      arguments(replace_tensors(arguments, [](const at::Tensor&) { return placeholder_tensor(); })),
      device(device),
      state(std::move(state)) {}

Storages RecordedCall::operator()(ValueLookup lookup) const {
  const KernelState::Guard as_in_forward(*state);
  const c10::DeviceGuard on_device(device);
  auto next = tensors.begin();
  torch::jit::Stack stack = replace_tensors(arguments, [&](const at::Tensor&) {
    const auto& [view, value, constant] = *next++;
    if (value != plan::kNone) return view.of(lookup(value));
    return constant ? view.of(constant) : view.stand_in(device).zero_();
  });
  for (c10::IValue& argument : stack) {
    if (argument.isGenerator()) argument = argument.toGenerator().clone();  // the next replay starts there again
  }
  const c10::Storage mean = statistics == plan::kNone ? c10::Storage() : lookup(statistics);
  const c10::Storage inverse_deviation = mean ? lookup(statistics + 1) : c10::Storage();
  if (!inverse_deviation ||
      !normalize_with_statistics(stack, outputs[1].view.of(mean), outputs[2].view.of(inverse_deviation))) {
    op.callBoxed(stack);
  }

  Storages storages;
  size_t position = 0;
  for_each_tensor(stack, [&](const at::Tensor& result) {
    if (storages.size() == outputs.size() || outputs[storages.size()].position != position++) return;
    const Output& output = outputs[storages.size()];
    if (View(result) == output.view && bytes_of(result.storage()) == output.bytes) {
      storages.push_back(result.storage());
    }
  });
  TORCH_CHECK(
      storages.size() == outputs.size(), "slimgrad: recomputing ", op.operator_name(),
      " gave another shape, layout or type than in forward. Run it under slimgrad.paused(), and please report this.");
  return storages;
}

PrivateDraw::PrivateDraw(c10::IValue& argument, c10::Device device)
    : real_(generator_in(argument, device)), lock_(real_.mutex()), start_(real_.clone()), private_(real_.clone()) {
  argument = private_;
}

PrivateDraw::~PrivateDraw() {
  const OwnOperatorsGuard own;
  real_.set_state(private_.get_state());
}

}  // namespace slimgrad::detail
