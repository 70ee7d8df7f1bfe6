#include "scope/custom_function.h"

#include "scope/dispatcher.h"
#include "scope/packed_tensor.h"
#include "scope/returned_saves.h"
#include "torch/interpreter.h"
#include "torch/stack.h"

namespace slimgrad::detail {

std::unique_ptr<CustomFunctionCall> CustomFunctionCall::begin(const std::string& name, at::TensorList inputs,
                                                              bool is_compiled, at::TensorList only_read) {
  const torch::jit::Stack arguments(inputs.begin(), inputs.end());
  auto step = ScopeDispatcher::step_recording(arguments);
  if (!step) return nullptr;
  for (const at::Tensor& input : inputs) {
    const auto is_input = [&](const at::Tensor& tensor) { return tensor.is_same(input); };
    if (!only_read.empty() && std::ranges::none_of(only_read, is_input)) ScopeDispatcher::before_compiled_write(input);
  }
  return std::make_unique<CustomFunctionCall>(std::move(step), rule_of_function(name), arguments, is_compiled,
                                              only_read);
}

CustomFunctionCall::CustomFunctionCall(std::shared_ptr<Step> step, const OpRule& rule, Arguments inputs,
                                       bool is_compiled, at::TensorList only_read)
    : step_(std::move(step)),
      call_(step_->prepare(rule, nullptr, inputs, site_)),
      monitored_(step_, rule, inputs, is_compiled ? CallMonitor::Kind::kCompiled : CallMonitor::Kind::kFunction,
                 only_read) {}

bool CustomFunctionCall::needs_rerun(Arguments results, const OpaqueCall& opaque) const {
  return std::ranges::any_of(results, [&](const c10::IValue& result) {
    const at::Tensor& tensor = result.toTensor();
    return is_plain(tensor) && opaque.has_made(tensor.storage()) && !step_->knows_history_of(tensor);
  });
}

// A compiled graph moves its batch norms' statistics itself. A replay gets a copy of them as they were, to move again.
bool CustomFunctionCall::read_old_contents_of_written_inputs(std::vector<size_t>& positions) {
  const auto& written = monitored_->written_inputs();
  if (!std::ranges::all_of(written, [](const auto& input) { return static_cast<bool>(input.old_contents); }))
    return false;
  for (const auto& [storage, old_contents] : written) {
    for (size_t i = 0; i < call_.arguments.size(); ++i) {
      const at::Tensor argument = call_.arguments[i].toTensor();
      if (!argument.storage().is_alias_of(storage)) continue;
      call_.arguments[i] = View(argument).of(old_contents);
      positions.push_back(i);
    }
  }
  return true;
}

void CustomFunctionCall::finish(at::TensorList outputs, c10::ArrayRef<Saved> saved,
                                c10::function_ref<Rerun()> make_rerun) {
  OpaqueCall opaque = monitored_->finish();
  torch::jit::Stack results(outputs.begin(), outputs.end());
  SaveCollector collector;
  std::vector<at::Tensor> packed;
  for (const auto& [tensor, variable] : saved) {
    results.emplace_back(tensor);
    if (variable == nullptr || !is_plain(tensor)) continue;
    pack_after_saving(*variable, collector);
    packed.push_back(tensor);
  }
  const auto has_node = [](const at::Tensor& output) { return output.grad_fn() != nullptr; };
  if (const auto* output = std::ranges::find_if(outputs, has_node); output != outputs.end() && !packed.empty()) {
    hold_returned_saves(*output->grad_fn(), packed);
  }

  std::vector<size_t> copied;
  if (monitored_->is_pure() && needs_rerun(results, opaque) && read_old_contents_of_written_inputs(copied)) {
    if (Rerun rerun = make_rerun()) {
      opaque.rerun = [rerun = std::move(rerun), copied](torch::jit::Stack& stack) {
        std::vector<at::Tensor> tensors;
        for (c10::IValue& argument : std::exchange(stack, {})) tensors.push_back(std::move(argument).toTensor());
        for (const size_t i : copied) {
          const c10::Storage& original = tensors[i].storage();
          tensors[i] = View(tensors[i]).of(copy_storage(original, 0, bytes_of(original)));
        }
        for (at::Tensor& result : rerun(std::move(tensors))) stack.emplace_back(std::move(result));
      };
    }
  }
  const auto is_input = [&](const c10::Storage& storage) {
    return std::ranges::any_of(monitored_->written_inputs(),
                               [&](const auto& input) { return input.storage.is_alias_of(storage); });
  };
  opaque.has_made = [has_made = opaque.has_made, &is_input](const c10::Storage& storage) {
    return has_made(storage) && !is_input(storage);
  };
  call_.opaque = &opaque;
  step_->commit(call_, site_, results, collector.saved);
}

void offer_checkpoint_input(const at::Tensor& tensor, AutogradSavedVariable& variable) {
  const c10::IValue argument(tensor);
  const auto step = ScopeDispatcher::step_recording(argument);
  if (!step || !step->has_goal() || variable.has_hooks()) return;
  Step::CallSite site;
  Call call = step->prepare(rule_of_function("checkpoint"), nullptr, argument, site);
  call.begins_checkpoint = true;
  SaveCollector collector;
  const Interpreter* const python = Interpreter::installed();
  if (step->knows_history_of(tensor) && (python == nullptr || !python->has_own_object(tensor))) {
    pack_after_saving(variable, collector);
  }
  step->commit(call, site, {}, collector.saved);
}

void follow_cpp_functions() {
  // Nothing announces such a function. Its forward is a short stretch without grad mode, and what it saves is all that
  // autograd saves between two operators.
  struct Hook final : SavedTensorHook {
    std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override {
      const auto packed = std::make_shared<PackedTensor>(tensor);
      const c10::IValue argument(tensor);
      const c10::AutoGradMode as_when_saved(true);  // autograd turns it off for a hook
      if (!tensor.requires_grad()) return packed;   // it comes back as the very tensor
      if (const auto step = ScopeDispatcher::step_recording(argument)) {
        Step::CallSite site;
        Call call = step->prepare(rule_of_function("a custom function"), nullptr, {}, site);
        step->commit(call, site, {}, packed);
      } else {
        packed->abandon();
      }
      return held_if_returned(packed, tensor);
    }
  };
  if (Interpreter::installed() != nullptr) return;
  set_default_hook_finder([]() -> SavedTensorHook* {
    static Hook hook;
    const auto step = ScopeDispatcher::current_step();
    const bool applies = step && step->has_goal() && !step->is_locked_by_this_thread() && is_intercepting() &&
                         *ScopeDispatcher::pauses_of_this_thread() == 0 && thread_mode() == ThreadMode::kForward;
    return applies ? &hook : nullptr;
  });
}

}  // namespace slimgrad::detail
