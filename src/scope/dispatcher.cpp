#include "scope/dispatcher.h"

#include <pthread.h>

#include "paging/pager.h"
#include "scope/call_monitor.h"
#include "scope/record_operator.h"
#include "scope/tiling_calls.h"
#include "tiles/deferring.h"
#include "torch/forward_state.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

constexpr int kMostNoGradOperators = 256;

// `address` lets `intercept` recognise its dispatcher without locking the weak pointer for every operator.
struct ThreadInScope {
  std::weak_ptr<ScopeDispatcher> dispatcher;
  const ScopeDispatcher* address = nullptr;
  /// On an accelerator's autograd thread: the one backward for which it is in the scope.
  BackwardId only_in = BackwardId::kNone;

  [[nodiscard]] bool is_in(const ScopeDispatcher* other) const {
    return address == other && (only_in == BackwardId::kNone || only_in == current_backward());
  }
};

thread_local ThreadInScope thread_in_scope;

// Autocast holds the cast of every trained weight until its block ends, so none could be evicted. Without that cache,
// the gradient of a weight that is used twice would round differently. So the cast is paged like its weight.
bool try_paging_cast(const OperatorCall& call) {
  const at::Tensor& weight = call.arguments()[0].toTensor();
  const auto place = autocast_caches_cast_of(weight) ? place_of(weight) : nullptr;
  if (!place) return false;
  call.proceed_unseen();
  const at::Tensor& cast = call.results()[0].toTensor();
  if (is_large(cast)) Pager::of(cast.device()).manage(cast, place);
  return true;
}

}  // namespace

std::shared_ptr<ScopeDispatcher> ScopeDispatcher::enter(std::shared_ptr<ScopeState> scope) {
  // A worker that is forked inside a scope never leaves it.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { thread_in_scope = {}; });
  std::shared_ptr<ScopeDispatcher> dispatcher(new ScopeDispatcher(std::move(scope)));
  const auto step = dispatcher->step_ = dispatcher->scope_->running_step();
  if (!step || step->is_over(/*at_entry=*/true)) dispatcher->start_step(step ? step->device() : at::kCPU);
  dispatcher->step_->set_dispatcher(dispatcher);
  thread_in_scope = {dispatcher, dispatcher.get()};
  return dispatcher;
}

std::shared_ptr<ScopeDispatcher> ScopeDispatcher::current() {
  auto dispatcher = thread_in_scope.dispatcher.lock();
  return dispatcher && !dispatcher->has_left_ && thread_in_scope.is_in(dispatcher.get()) ? dispatcher : nullptr;
}

std::shared_ptr<Step> ScopeDispatcher::current_step() {
  const auto dispatcher = current();
  return dispatcher ? dispatcher->step_ : nullptr;
}

std::shared_ptr<Step> ScopeDispatcher::step_recording(Arguments arguments) {
  const auto self = current();
  if (!self || self->step_->is_locked_by_this_thread()) return nullptr;
  return self->is_recording(thread_mode()) && self->select_step_for(arguments) ? self->step_ : nullptr;
}

const std::shared_ptr<std::atomic<int>>& ScopeDispatcher::pauses_of_this_thread() {
  thread_local const auto pauses = std::make_shared<std::atomic<int>>(0);
  return pauses;
}

bool ScopeDispatcher::records_backward_of(Step& step) {
  if (!c10::GradMode::is_enabled() || thread_mode() != ThreadMode::kCreateGraph) return false;
  if (const auto self = current()) return self->step_.get() == &step && self->is_recording(ThreadMode::kCreateGraph);
  // Autograd's thread for an accelerator inherits the dispatch key, and nothing else, from the thread that is waiting.
  const auto waiting = step.dispatcher();
  if (step.device().is_cpu() || !waiting || waiting->has_left_ || !is_intercepting()) return false;
  thread_in_scope = {waiting, waiting.get(), current_backward()};
  at_end_of_backward([guard = std::make_shared<std::optional<InterceptGuard>>(waiting)] { guard->reset(); });
  return records_backward_of(step);
}

void ScopeDispatcher::add_inner_scope(const std::shared_ptr<ScopeState>& scope) {
  const std::scoped_lock lock(mutex_);
  inner_scopes_.push_back(scope);
  step_->join(scope);
  for (const auto& sibling : siblings_) sibling->join(scope);
}

void ScopeDispatcher::remove_inner_scope(const std::shared_ptr<ScopeState>& scope) {
  const std::scoped_lock lock(mutex_);
  inner_scopes_.erase(std::ranges::find(inner_scopes_, scope));
}

std::optional<BudgetError> ScopeDispatcher::leave() {
  const std::scoped_lock lock(mutex_);
  has_left_ = true;
  auto error = step_->end_forward();
  for (const auto& sibling : siblings_) {
    auto other = sibling->end_forward();
    if (other && (!error || other->needed_bytes > error->needed_bytes)) error = std::move(other);
  }
  if (error) {
    step_->finish();
    std::ranges::for_each(siblings_, &Step::finish);
  }
  // The last of several steps has had its warning. An error at the end of a whole run would only lose the result.
  if (steps_trained_ > 0 && step_->has_trained()) return std::nullopt;
  if (error && may_undo()) return undo_->undo(*error);
  return error;
}

// The program may catch the error inside the scope and go on, so forward is undone now, and the log starts afresh.
void ScopeDispatcher::throw_in_operator(BudgetError error) {
  const bool undoes = may_undo();
  if (undoes) {
    const OwnOperatorsGuard own;
    error = std::exchange(undo_, std::make_shared<ForwardUndo>())->undo(error);
  }
  if (before_error_in_operator != nullptr) before_error_in_operator(error, undoes);
  throw std::move(error);
}

void ScopeDispatcher::abandon() {
  const std::scoped_lock lock(mutex_);
  has_left_ = true;
  // The exception may keep the graph alive, and the next forward shouldn't share its budget with that.
  if (!has_started_step_) return;
  step_->finish();
  std::ranges::for_each(siblings_, &Step::finish);
}

void ScopeDispatcher::start_step(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  // A graph that may yet get its backward stays under its own step, whose meter goes on counting the new one too.
  const bool awaits_backward = step_ && step_->device() == device && step_->lifetime().awaits_backward();
  if (step_ && !awaits_backward) step_->finish();
  step_ = Step::start(scope_, device, /*is_sibling=*/!siblings_.empty());
  step_->set_dispatcher(weak_from_this());
  has_started_step_ = true;
  for (const auto& inner : inner_scopes_) step_->join(inner);
}

void ScopeDispatcher::switch_to(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(siblings_, device, &Step::device);
  if (found != siblings_.end()) return std::swap(step_, *found);
  auto next = scope_->running_step(device);
  if (!next || next->is_over(/*at_entry=*/true)) {
    if (next && !next->lifetime().awaits_backward()) next->finish();
    next = Step::start(scope_, device, /*is_sibling=*/true);
  }
  siblings_.push_back(std::exchange(step_, std::move(next)));
  step_->set_dispatcher(weak_from_this());
  for (const auto& inner : inner_scopes_) step_->join(inner);
}

// See Note [Where a scope listens].
bool ScopeDispatcher::is_recording(ThreadMode mode) {
  if (*pauses_of_this_thread() > 0 || CallMonitor::is_in_unrecorded_call()) return false;
  switch (mode) {
    case ThreadMode::kForward:
      no_grad_operators_in_a_row_ = 0;
      return true;
    case ThreadMode::kOtherHooks:
      no_grad_operators_in_a_row_ = 0;
      return step_->has_goal();  // without one, a checkpointed block is too costly to replay
    case ThreadMode::kCreateGraph:
      return !step_->is_over(/*at_entry=*/false);
    case ThreadMode::kNoGrad:
      if (CallMonitor::is_in_call()) return true;
      return step_->has_goal() && step_->lifetime().has_saved() && !step_->lifetime().has_run_backward() &&
             !step_->is_over(/*at_entry=*/false) && ++no_grad_operators_in_a_row_ <= kMostNoGradOperators;
    default:
      return false;
  }
}

// Starts a new step if one is due, and returns whether it can record these arguments. A step manages one stream of one
// device. Each accelerator gets a step, and the CPU has one only until an operator runs on an accelerator.
bool ScopeDispatcher::select_step_for(Arguments arguments) {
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
  const c10::Device target = plain ? requested_accelerator(arguments).value_or(device.value_or(at::kCPU)) : at::kCPU;
  const bool may_change_step = !CallMonitor::is_in_call() && !is_in_backward();
  if (may_change_step && !target.is_cpu() && !step_->device().is_cpu() && target != step_->device() &&
      !is_capturing(target)) {
    switch_to(target);
  }
  const bool has_left_stream = !step_->is_on_its_stream();
  // Plain PyTorch holds saved tensors until backward, so programs omit `record_stream`. We may free them sooner.
  if (has_left_stream) record_current_stream(arguments, step_->device());
  if (!plain) return false;
  if (may_change_step) {
    if (step_->is_over(/*at_entry=*/false)) {
      // Backward never raises, so the error of a step whose backward ran inside the scope comes before the next step.
      std::optional<BudgetError> error;
      if (const std::scoped_lock lock(mutex_); step_->lifetime().has_saved()) {
        ++steps_trained_;
        if (step_->lifetime().has_run_backward()) error = step_->end_forward();
        if (error && step_->report().stats.over_budget_bytes == 0) error.reset();
      }
      start_step(step_->device());
      if (error) throw_in_operator(*std::move(error));
    }
    const bool moves = step_->device().is_cpu() || (has_left_stream && !step_->lifetime().has_saved());
    if (moves && !target.is_cpu() && !is_capturing(target)) start_step(target);
  }
  return device.value_or(has_scalar ? at::kCPU : target) == step_->device() && step_->is_on_its_stream();
}

bool ScopeDispatcher::try_substitute(const OperatorCall& call, const OpRule& rule) {
  if (call.awaits_autocast() || !select_step_for(call.arguments())) return false;
  if (rule.substitute_overwrites_input && !step_->knows_history_of(call.arguments()[0].toTensor())) return false;
  const auto arguments = rule.check_as_original != nullptr ? call.arguments().vec() : std::vector<c10::IValue>();
  if (!rule.substitute(call.stack)) return false;
  if (rule.check_as_original != nullptr) rule.check_as_original(arguments, call.results()[0].toTensor());
  return true;
}

void ScopeDispatcher::route(const OperatorCall& call, const OpRule& rule, ThreadMode mode) {
  if (rule.is_profiler_marker) {
    if (call.ends_sharded_block()) step_->end_block();
    return call.proceed_unseen();
  }
  if (mode == ThreadMode::kForward && step_->skips_small_loop() && !step_->is_over(/*at_entry=*/false) &&
      step_->is_on_its_stream()) {
    call.proceed_unseen();
    if (!rule.is_view) step_->note_skipped(call.results());
    return;
  }
  if (rule.casts && !CallMonitor::is_in_call() && try_paging_cast(call)) return;
  if (step_->may_tile()) note_writes_for_tiles(*step_, rule, call.arguments());
  const bool may_tile = may_begin_tiles(*step_);
  if (may_tile && !call.awaits_autocast()) {
    const int64_t bytes = tiles::widened_bytes(rule, call.arguments());
    if (bytes > 0 && select_step_for(call.arguments()) && try_tiles(*std::shared_ptr(step_), call, rule, bytes)) return;
  }
  const bool is_recorded = is_recording(mode);
  if (is_recorded && mode == ThreadMode::kForward && rule.substitute != nullptr && try_substitute(call, rule)) return;
  if ((is_recorded || CallMonitor::is_in_call()) && ((rule.is_wrapper && is_intercepting()) || call.decomposes()))
    return call.proceed();
  if (CallMonitor::looks_into(rule) || (may_tile && call.decomposes())) return call.proceed();
  if (!is_recorded || rule.is_view || !select_step_for(call.arguments())) return call.proceed_unseen();
  record_operator(std::shared_ptr<Step>(step_), call, rule);
}

void ScopeDispatcher::before_compiled_write(const at::Tensor& tensor) {
  const auto self = current();
  if (self && self->may_undo()) self->undo_->before_write(tensor, self->step_->is_known());
}

void ScopeDispatcher::intercept(const OperatorCall& call) {
  if (!thread_in_scope.is_in(this) || step_->is_locked_by_this_thread()) return call.proceed_unseen();
  const ThreadMode mode = thread_mode();
  if (mode == ThreadMode::kBackward && !CallMonitor::is_in_call()) return call.proceed_unseen();
  const OpRule& rule = rule_of(call.op);
  if (!step_->has_budget() || is_in_backward()) return route(call, rule, mode);
  const bool is_evaluation = !was_entered_for_training_ && !c10::GradMode::is_enabled();
  // Nothing is recorded in evaluation, but the limit is still one on the device that it runs on.
  if (is_evaluation && step_->device().is_cpu()) select_step_for(call.arguments());
  try {
    // What follows a backward may be an optimiser, which must not be stopped half way.
    const bool may_stop = may_undo() || (c10::GradMode::is_enabled() && !step_->has_trained());
    const Step::Stoppable stoppable(may_stop ? step_.get() : nullptr);
    if (!may_undo() || is_evaluation) return route(call, rule, mode);
    std::shared_ptr(undo_)->around(call, rule, step_->is_known(), [&] { route(call, rule, mode); });
  } catch (const OverLimit& over) {
    throw_in_operator(step_->stop(over, rule.name));
  }
}

}  // namespace slimgrad::detail
