#include "tape/recipe.h"

#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include "replay/checksum.h"
#include "replay/generators.h"
#include "torch/intercept.h"
#include "torch/saved_tensor_hook.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

const at::Tensor& placeholder_tensor() {
  static const auto* const tensor = new at::Tensor(flat_view(allocate_storage(0, at::kCPU), at::kByte));
  return *tensor;
}

/// Gives a second run what the first one had: its random numbers, from a private generator, and its zeroed allocations.
class SecondRun final : public Interceptor {
 public:
  SecondRun(at::Generator generator, bool allocates_zeros)
      : generator_(std::move(generator)), allocates_zeros_(allocates_zeros) {}

  void intercept(const OperatorCall& outer_call) override {
    const OperatorCall call{outer_call.op, outer_call.keys, outer_call.stack, nullptr};  // no one else sees a replay
    const OpRule& rule = rule_of(call.op);
    if (rule.generator && generator_.defined()) {
      torch::jit::peek(call.stack, *rule.generator, call.arguments().size()) = generator_;
    } else if (!rule.is_builtin || rule.draws || call.decomposes()) {
      return call.proceed();
    }
    call.proceed_unseen();
    if (allocates_zeros_ && rule.only_allocates()) zero_uninitialised(call.results());
  }

 private:
  at::Generator generator_;
  bool allocates_zeros_;
};

// Unlike a kernel of PyTorch's, such code may save tensors, fill autocast's cache and draw without being told how.
std::function<void(torch::jit::Stack&)> without_traces(const OpaqueCall& opaque) {
  return
      [rerun = opaque.rerun, generator = opaque.generator, zeros = opaque.allocates_zeros](torch::jit::Stack& stack) {
        const NoHooksGuard no_hooks;
        const auto restore_cache = c10::make_scope_exit(
            [was_on = at::autocast::is_autocast_cache_enabled()] { at::autocast::set_autocast_cache_enabled(was_on); });
        at::autocast::set_autocast_cache_enabled(false);
        const InterceptGuard as_in_first_run(
            std::make_shared<SecondRun>(generator.defined() ? snapshot_of(generator) : generator, zeros));
        rerun(stack);
      };
}

}  // namespace

RecordedCall::RecordedCall(const Call& call, c10::Device device, std::shared_ptr<const ReplayContext> context,
                           std::pmr::memory_resource& arena)
    : rule_(&call.rule), arguments_(&arena), device_(device), context_(std::move(context)) {
  append_replacing_tensors(call.arguments, [](const at::Tensor&) { return placeholder_tensor(); }, arguments_);
  if (call.opaque != nullptr) {
    opaque_code_ = without_traces(*call.opaque);
  } else {
    op_ = *call.op;
  }
}

torch::jit::Stack RecordedCall::arguments_from(ValueLookup lookup) const {
  auto next = tensors.begin();
  torch::jit::Stack stack = replace_tensors(Arguments(arguments_.data(), arguments_.size()), [&](const at::Tensor&) {
    const auto& [view, value, constant, is_scratch] = *next++;
    if (value != plan::kNone) return view.of(lookup(value));
    if (constant) return view.of(constant);
    if (is_scratch) return view.stand_in(device_).zero_();
    // Only its shape is read, unless the dispatcher resolves a lazy conjugation or negation first.
    const at::Tensor shape = view.of(allocate_storage(0, device_));
    return shape.is_conj() || shape.is_neg() ? view.stand_in(device_) : shape;
  });
  for (c10::IValue& argument : stack) {
    if (argument.isGenerator()) argument = argument.toGenerator().clone();  // the next replay starts there again
  }
  return stack;
}

bool RecordedCall::try_shortcut(torch::jit::Stack& stack, ValueLookup lookup) const {
  if (rule_->shortcut == nullptr) return false;
  c10::SmallVector<at::Tensor, 2> later_results;
  for (size_t i = 1; i < outputs.size(); ++i) {
    const c10::Storage storage = lookup(first_output + static_cast<plan::ValueId>(i));
    if (!storage) return false;
    later_results.push_back(outputs[i].view.of(storage));
  }
  return rule_->shortcut(stack, later_results);
}

Storages RecordedCall::operator()(ValueLookup lookup) const {
  // Other threads would see settings of the whole process change under them. Without forward's, the replay either
  // gives the same bits anyway or fails its checksum.
  const bool sets_process =
      !context_->state.has_current_process_settings() && !context_->concurrency.has_seen_other_threads();
  const KernelState::Guard as_in_forward(context_->state, sets_process);
  const c10::DeviceGuard on_device(device_);
  torch::jit::Stack stack = arguments_from(lookup);
  if (opaque_code_) {
    opaque_code_(stack);
  } else if (c10::Storage elsewhere = rule_->out_form ? lookup(first_output) : c10::Storage()) {
    stack.emplace_back(outputs[0].view.of(std::move(elsewhere)));
    rule_->out_form->callBoxed(stack);
  } else if (!try_shortcut(stack, lookup)) {
    op_->callBoxed(stack);
  }

  Storages storages;
  size_t position = 0;
  for_each_tensor(stack, [&](const at::Tensor& result) {
    if (storages.size() == outputs.size() || outputs[storages.size()].position != position++) return;
    const Output& output = outputs[storages.size()];
    if (is_plain(result) && View(result) == output.view && bytes_of(result.storage()) == output.bytes) {
      storages.push_back(result.storage());
    }
  });
  TORCH_CHECK(storages.size() == outputs.size(), "slimgrad: recomputing ", rule_->name,
              " gave another shape, layout or type than in forward. Keep the default dtype and the backends' flags as "
              "they were until backward is over, or run it under slimgrad.paused().");
  return storages;
}

}  // namespace slimgrad::detail
