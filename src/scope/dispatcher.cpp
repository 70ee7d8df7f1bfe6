#include "scope/dispatcher.h"

#include <pthread.h>
#include <torch/csrc/autograd/function_hook.h>

#include <cstdlib>

#include "torch/placement.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

thread_local ScopeDispatcher* outermost_session = nullptr;
thread_local int pause_depth = 0;

bool is_disabled() {
  const char* value = std::getenv("SLIMGRAD_DISABLE");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

/// PyTorch's operator refuses what it saved once that is changed in place. So does its substitute, which saves less.
struct CheckBeforeBackward final : torch::autograd::FunctionPreHook {
  explicit CheckBeforeBackward(const at::Tensor& tensor) : version(tensor) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
    version.enforce();
    return gradients;
  }

  VersionCheck version;
};

/// The arguments that PyTorch's own operator saves as they are.
c10::SmallVector<at::Tensor, 2> saved_by_original(const OperatorInfo& info, c10::ArrayRef<c10::IValue> arguments) {
  if (info.name.starts_with("max_pool")) return {arguments[0].toTensor()};
  if (info.name != "cross_entropy_loss") return {};
  c10::SmallVector<at::Tensor, 2> saved;
  const at::Tensor& target = arguments[1].toTensor();
  if (target.dim() == 1 || target.dim() == 3 || target.is_contiguous()) saved.push_back(target);  // or else a copy
  if (arguments[2].isTensor() && arguments[2].toTensor().defined()) saved.push_back(arguments[2].toTensor());
  return saved;
}

}  // namespace

ScopeDispatcher::ScopeDispatcher(std::shared_ptr<ScopeState> scope) : scope_(std::move(scope)) {
  if (is_disabled() || ScopesIgnored::is_on()) return;
  if (outermost_session != nullptr) {
    inner_scopes_ = outermost_session->inner_scopes_;
    inner_scopes_->push_back(scope_);
    if (outermost_session->step_) outermost_session->step_->join(scope_);
    return;
  }
  // A worker that is forked inside a scope never leaves it.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { outermost_session = nullptr; });
  inner_scopes_ = std::make_shared<std::vector<std::shared_ptr<ScopeState>>>();
  step_ = scope_->running_step();
  if (!step_ || step_->is_spent(/*at_entry=*/true)) start_step(step_ ? step_->device() : at::kCPU);
  guard_.emplace(*this);
  outermost_session = this;
}

ScopeDispatcher::~ScopeDispatcher() {
  if (outermost_session == this) outermost_session = nullptr;
  if (guard_ || !inner_scopes_) return;
  const auto found = std::ranges::find(*inner_scopes_, scope_);
  if (found != inner_scopes_->end()) inner_scopes_->erase(found);
}

std::optional<BudgetError> ScopeDispatcher::leave() {
  if (!step_) return std::nullopt;
  auto refusal = step_->end_forward();
  if (steps_trained_ == 0) return refusal;
  // A scope around a whole run has had its warning. An error at the end would only lose the result.
  return step_->has_saved() ? std::nullopt : earlier_refusal_;
}

void ScopeDispatcher::abandon() {
  // The exception may keep the graph alive, and the next forward shouldn't share its budget with that.
  if (step_ && owns_step_) step_->finish();
}

Step* ScopeDispatcher::current_step() {
  return outermost_session == nullptr ? nullptr : outermost_session->step_.get();
}

void ScopeDispatcher::pause(bool paused) {
  pause_depth += paused ? 1 : -1;
}

void ScopeDispatcher::start_step(c10::Device device) {
  if (step_) step_->finish();
  step_ = Step::start(scope_, device);
  owns_step_ = true;
  for (const auto& inner : *inner_scopes_) step_->join(inner);
}

// A step manages one stream of one device: the first accelerator that it meets, or else the CPU.
bool ScopeDispatcher::prepare_step(c10::ArrayRef<c10::IValue> arguments) {
  const bool has_left_stream = !step_->is_on_its_stream();
  // Plain PyTorch would hold a saved tensor until backward, so the program may not have done this.
  if (has_left_stream) record_current_stream(arguments, step_->device());

  bool plain = true;
  bool has_scalar = false;
  std::optional<c10::Device> device;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    plain = plain && is_plain(tensor);
    if (!plain) return;
    if (tensor.is_cpu() && tensor.dim() == 0) {  // it goes with any device
      has_scalar = true;
    } else {
      plain = !device || device == tensor.device();
      device = tensor.device();
    }
  });
  if (!plain) return false;
  if (step_->is_spent(/*at_entry=*/false)) {
    if (step_->has_saved()) earlier_refusal_ = ++steps_trained_ == 1 ? step_->end_forward() : std::nullopt;
    start_step(step_->device());
  }
  const c10::Device target = requested_accelerator(arguments).value_or(device.value_or(at::kCPU));
  const bool moves = step_->device().is_cpu() || (has_left_stream && !step_->has_saved());
  if (moves && !target.is_cpu() && !is_capturing(target)) start_step(target);
  return device.value_or(has_scalar ? at::kCPU : target) == step_->device() && step_->is_on_its_stream();
}

bool ScopeDispatcher::try_substitute(const OperatorCall& call, const OperatorInfo& info) {
  // See SavedRecord::borrowed.
  if (info.name == "cross_entropy_loss" && !step_->knows_history_of(call.arguments()[0].toTensor())) return false;
  const auto checked = saved_by_original(info, call.arguments());
  if (!info.substitute(call.stack)) return false;
  for (const at::Tensor& tensor : checked) {
    call.results()[0].toTensor().grad_fn()->add_pre_hook(std::make_unique<CheckBeforeBackward>(tensor));
  }
  return true;
}

void ScopeDispatcher::intercept(const OperatorCall& call) {
  if (outermost_session != this || pause_depth > 0 || step_->is_own_turn() || !is_plain_forward())
    return call.proceed_unseen();
  const OperatorInfo& info = info_of(call.op);
  if (ends_sharded_block(info, call.arguments())) step_->end_block();
  if (info.substitute != nullptr && !call.keys.has_any(c10::autocast_dispatch_keyset) &&
      prepare_step(call.arguments()) && try_substitute(call, info)) {
    return;
  }
  if (decomposes(call.op, call.keys)) return call.proceed();
  if (info.view || !prepare_step(call.arguments())) return call.proceed_unseen();
  step_->record(call, info);
}

}  // namespace slimgrad::detail
