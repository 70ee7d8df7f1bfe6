#include "profile/trial_run.h"

#include <ATen/Context.h>
#include <slimgrad/bytes.h>

#include "rules/op_rule.h"
#include "torch/autograd_state.h"
#include "torch/identity.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

// Smaller tensors may be counters and flags that steer the program.
constexpr int64_t kLeastSkippedWriteBytes = 4_KiB;

bool is_declared_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_also_read(const OperatorCall& call, const at::Tensor& output) {
  int uses = 0;
  for_each_tensor(call.arguments(), [&](const at::Tensor& tensor) { uses += tensor.is_same(output) ? 1 : 0; });
  return uses > 1;
}

bool is_worth_skipping(const at::Tensor& written) {
  return written.is_floating_point() && written.numel() * written.element_size() >= kLeastSkippedWriteBytes;
}

/// Ends the call without running it, if all that it would do is write arguments and return them.
bool try_skipping(const OperatorCall& call) {
  const auto& arguments = call.op.schema().arguments();
  if (!call.op.schema().is_mutable() || call.op.hasTag(at::Tag::inplace_view)) return false;
  torch::jit::Stack results;
  for (const c10::Argument& result : call.op.schema().returns()) {
    const auto same = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
      return result.alias_info() != nullptr && is_declared_written(argument) &&
             *argument.alias_info() == *result.alias_info();
    });
    if (same == arguments.end() || same->is_out()) return false;  // `out=` may resize
    results.push_back(call.arguments()[same - arguments.begin()]);
  }
  torch::jit::drop(call.stack, arguments.size());
  call.stack.insert(call.stack.end(), results.begin(), results.end());
  return true;
}

}  // namespace

TrialRun::TrialRun(c10::Device device) {
  undo_log_.record_generator(at::globalContext().defaultGenerator(at::kCPU));
  undo_log_.record_generator(at::globalContext().defaultGenerator(device));
}

TrialRun::~TrialRun() {
  try {
    undo();
  } catch (const std::exception& error) {
    TORCH_WARN("slimgrad: not all that a trial step changed could be put back: ", error.what());
  }
}

void TrialRun::undo() {
  undo_log_.rewind_generators(nullptr);
  undo_log_.rewind_tensors(nullptr);
  for (const auto& [key, leaf] : leaves_) {
    const at::Tensor tensor(leaf.tensor.lock());
    if (!tensor.defined()) continue;
    if (leaf.data.defined() && !(is_plain(tensor) && is_same_view(tensor, leaf.data))) tensor.set_data(leaf.data);
    tensor.mutable_grad() = leaf.gradient;
  }
}

void TrialRun::remember_gradient(const at::Tensor& leaf) {
  leaves_.try_emplace(tensor_id(leaf), Leaf{WeakTensor(leaf.getIntrusivePtr()), leaf.grad()});
}

void TrialRun::adopt(const at::Tensor& leaf) {
  remember_gradient(leaf);
  Leaf& entry = leaves_.at(tensor_id(leaf));
  if (std::exchange(entry.is_adopted, true)) return;
  const OwnOperatorsGuard unseen;
  const c10::NoGradGuard no_grad;
  if (is_plain(leaf)) {
    entry.data = leaf.variable_data();
    leaf_storages_.insert(storage_of(leaf));
  }
  if (!leaf.grad().defined()) return;
  leaf.mutable_grad() = leaf.grad().clone();
  if (is_plain(leaf.grad())) new_storages_.insert(storage_of(leaf.grad()));
}

void TrialRun::run(c10::function_ref<void()> function) {
  undo_log_.forget_dead();
  const InterceptGuard intercepted(*this);
  function();
}

bool TrialRun::is_old(const at::Tensor& tensor) const {
  return !is_plain(tensor) || !new_storages_.contains(storage_of(tensor));
}

std::vector<at::Tensor> TrialRun::old_tensors_written_by(const OperatorCall& call) const {
  std::vector<at::Tensor> written;
  const auto& arguments = call.op.schema().arguments();
  for (const size_t i : rule_of(call.op).written_by(call.arguments())) {
    for_each_tensor(call.arguments()[i], [&](const at::Tensor& tensor) {
      // Hooks may step an optimiser. But what backward only overwrites is scratch: DDP's buckets, a compiled graph's
      // buffers. Copies of those would count towards the peak.
      const bool is_weight = is_plain(tensor) && leaf_storages_.contains(storage_of(tensor));
      const bool is_scratch = is_in_backward() && !is_weight && arguments[i].is_out() && !is_also_read(call, tensor);
      if (is_old(tensor) && !is_scratch) written.push_back(tensor);
    });
  }
  return written;
}

void TrialRun::intercept(const OperatorCall& call) {
  c10::SmallVector<const c10::StorageImpl*, 8> inputs;
  for_each_tensor(call.arguments(), [&](const at::Tensor& input) {
    if (is_plain(input)) inputs.push_back(storage_of(input));
    if (input.requires_grad() && input.is_leaf() && is_old(input) && !is_in_backward()) adopt(input);
  });
  if (call.announces_assignment()) {
    const at::Tensor& assigned = call.arguments()[0].toTensor();
    if (assigned.is_leaf() && is_old(assigned)) adopt(assigned);
  }
  for (const c10::IValue& argument : call.arguments()) {
    if (argument.isGenerator() && argument.toGenerator().defined()) undo_log_.record_generator(argument.toGenerator());
  }

  const std::vector<at::Tensor> written = old_tensors_written_by(call);
  if (!c10::GradMode::is_enabled() && std::ranges::any_of(written, is_worth_skipping) && try_skipping(call)) return;
  for (const at::Tensor& tensor : written) {
    undo_log_.record_data(tensor);
    undo_log_.record_version(tensor);
    undo_log_.record_contents(tensor);
  }

  const OpRule& rule = rule_of(call.op);
  if (call.decomposes() || rule.is_wrapper || rule.substitute != nullptr) {
    call.proceed();
  } else {
    call.proceed_unseen();
  }
  for_each_tensor(call.results(), [&](const at::Tensor& result) {
    if (is_plain(result) && std::ranges::find(inputs, storage_of(result)) == inputs.end()) {
      new_storages_.insert(storage_of(result));
    }
  });
}

}  // namespace slimgrad::detail
