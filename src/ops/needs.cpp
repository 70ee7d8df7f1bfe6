#include "ops/needs.h"

#include <algorithm>
#include <unordered_map>

#include "ops/backends.h"

namespace slimgrad::detail {
namespace {

using NeedRule = Need (*)(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& saved);

bool is_that_tensor(const c10::IValue& argument, const at::Tensor& saved) {
  return argument.isTensor() && argument.toTensor().is_same(saved);
}

bool is_differentiated(const c10::IValue& argument) {
  if (!argument.isTensor() || !argument.toTensor().defined()) return false;
  return argument.toTensor().requires_grad() || argument.toTensor()._fw_grad(0).defined();
}

Need sign_of_result(c10::ArrayRef<c10::IValue> /*arguments*/, const at::Tensor& /*saved*/) {
  return Need::kSign;
}

Need shape_of_input(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& saved) {
  const auto is_saved = [&](const c10::IValue& argument) { return is_that_tensor(argument, saved); };
  const bool only_input = is_saved(arguments[0]) && std::none_of(arguments.begin() + 1, arguments.end(), is_saved);
  return only_input ? Need::kShape : Need::kValues;
}

// Each of the two factors is read for the other's gradient.
Need need_of_convolution(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& saved) {
  const c10::IValue& input = arguments[0];
  const c10::IValue& weight = arguments[1];
  if (is_that_tensor(input, saved) && !is_differentiated(weight)) return Need::kShape;
  if (is_that_tensor(weight, saved) && !is_differentiated(input)) return Need::kShape;
  return Need::kValues;
}

Need need_of_batch_norm(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& saved) {
  const c10::IValue& weight = arguments[1];
  const bool training = arguments[5].toBool();
  return training || is_differentiated(weight) ? Need::kValues : shape_of_input(arguments, saved);
}

std::unordered_map<c10::OperatorHandle, NeedRule> make_need_rules() {
  std::unordered_map<c10::OperatorHandle, NeedRule> rules;
  const auto add = [&](NeedRule rule, std::initializer_list<const char*> names) {
    for (const char* name : names) rules.emplace(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), rule);
  };
  add(sign_of_result, {"aten::relu", "aten::relu_"});
  add(need_of_convolution, {"aten::convolution", "aten::_convolution"});
  add(need_of_batch_norm, {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"});
  add(shape_of_input,
      {"aten::avg_pool2d", "aten::avg_pool3d", "aten::_adaptive_avg_pool2d", "aten::_adaptive_avg_pool3d",
       "aten::max_pool2d_with_indices", "aten::max_pool3d_with_indices", "aten::adaptive_max_pool2d",
       "aten::adaptive_max_pool3d", "aten::fractional_max_pool2d", "aten::fractional_max_pool3d"});
  add(shape_of_input, {"aten::reflection_pad1d", "aten::reflection_pad2d", "aten::reflection_pad3d",
                       "aten::replication_pad1d", "aten::replication_pad2d", "aten::replication_pad3d"});
  add(shape_of_input,
      {"aten::gather", "aten::take", "aten::masked_select", "aten::nll_loss_forward", "aten::nll_loss2d_forward"});
  return rules;
}

}  // namespace

Need need_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, const at::Tensor& saved) {
  static const auto& rules = *new auto(make_need_rules());  // never destroyed: other threads may outlive statics
  const auto rule = rules.find(op);
  if (rule == rules.end()) return Need::kValues;
  const bool known_kernels = saved.layout() == at::kStrided && has_usual_kernels(saved.device());
  return known_kernels && saved.is_floating_point() ? rule->second(arguments, saved) : Need::kValues;
}

}  // namespace slimgrad::detail
