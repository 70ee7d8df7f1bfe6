#include "scope/step.h"

#include <ATen/Parallel.h>

#include "budget/budget_check.h"
#include "scope/call_monitor.h"
#include "scope/packed_tensor.h"
#include "scope/state.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

constexpr double kBackOffShare = 0.125;
constexpr auto kLongestWaitForLock = std::chrono::milliseconds(50);
constexpr size_t kOperatorsBetweenLooksAtLimit = 256;
constexpr double kLeastBudgetChangeShare = 1.0 / 32;

thread_local const Step* stoppable_step = nullptr;

int64_t largest_bytes(Arguments values) {
  int64_t bytes = 0;
  for_each_tensor(values,
                  [&](const at::Tensor& tensor) { bytes = std::max(bytes, is_plain(tensor) ? bytes_of(tensor) : 0); });
  return bytes;
}

/// A bit for each input that needs a gradient: whether it is a leaf that has one already.
size_t gradient_flags_of(Arguments arguments) {
  size_t flags = 0;
  for_each_tensor(arguments, [&](const at::Tensor& input) {
    if (!input.requires_grad()) return;
    const at::Tensor base = base_of(input);
    flags = 2 * flags + (base.is_leaf() && base.grad().defined() ? 1 : 0);
  });
  return flags;
}

/// Whether autograd, on its own, would have saved the very tensor and not a detached one.
bool is_saved_as_input(const at::Tensor& tensor, const Call& call, Arguments results) {
  const auto is_written = [&](size_t index) { return is_argument(tensor, call.arguments[index]); };
  return is_argument(tensor, call.arguments) && !is_argument(tensor, results) &&
         std::ranges::none_of(call.rule.declared_writes, is_written);
}

}  // namespace

/// Holds the step's lock. Allocations meanwhile count as the tape's and not towards an operator's baseline, and the
/// pointers that the tape takes aren't reported as writes.
class Step::Locked {
 public:
  explicit Locked(Step& step) : Locked(step, std::unique_lock(step.lock_)) {}
  Locked(Step& step, std::adopt_lock_t adopt) : Locked(step, std::unique_lock(step.lock_, adopt)) {}

  ~Locked() {
    step_.handle_deferred_events();
    step_.memory_.end_tapes_turn();
  }

  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  Locked(Step& step, std::unique_lock<StepLock> lock)
      : step_(step), lock_(std::move(lock)), trusted_(step.as_listener_) {
    step_.memory_.end_programs_turn(step_.tape_->own_bytes());
    step_.handle_deferred_events();
  }

  Step& step_;
  std::unique_lock<StepLock> lock_;
  TrustedAccessGuard trusted_;
};

Step::Step(const std::shared_ptr<ScopeState>& scope, c10::Device device)
    : device_(device), scopes_{scope}, memory_(device), match_(scope->plans()) {
  if (!is_capturing(device)) stream_ = current_stream(device);
}

std::shared_ptr<Step> Step::start(const std::shared_ptr<ScopeState>& scope, c10::Device device) {
  const plan::Goal goal = scope->goal_on(device);
  std::shared_ptr<Step> step(new Step(scope, device));
  step->as_listener_ = step;
  step->tape_.emplace(Tape::Options{device, goal, scope->offload_backend(), scope->options().verify,
                                    [&memory = step->memory_] { return memory.live_bytes(); }, step});
  step->overflow_.add_scope(scope, goal.budget_bytes);
  step->adopt_goal();
  step->add_gap_op();  // a placeholder, to carry the memory that is used before the first recorded operator
  if (c10::GradMode::is_enabled()) step->forward_ = Forward::kOpen;
  scope->begin(step);
  step->log_entry_ = StepLog::enrol(step);
  return step;
}

Step::~Step() {
  finish();
}

void Step::adopt_goal() {
  const plan::Goal& goal = tape_->goal();
  has_goal_ = goal.kind != plan::Goal::Kind::kFree;
  has_budget_ = goal.budget_bytes > 0;
  level_bytes_ = goal.budget_bytes;
  if (!has_goal_) return;
  memory_.meter()->call_above(goal.kind == plan::Goal::Kind::kBudget ? goal.budget_bytes : 0, weak_from_this());
}

// See Note [A limit is real memory].
void Step::follow_limit() {
  operators_at_last_look_ = modules_.size();
  if (!overflow_.has_limit() || is_finished_ || has_backed_off_) return;
  plan::Goal goal = tape_->goal();
  const int64_t budget_bytes = overflow_.measure_budget();
  const auto change_bytes = static_cast<double>(std::abs(budget_bytes - level_bytes_));
  if (goal.kind != plan::Goal::Kind::kBudget ||
      change_bytes <= kLeastBudgetChangeShare * static_cast<double>(level_bytes_))
    return;
  // Forward's peak so far is held against the goal, so the goal never falls.
  goal.budget_bytes = std::max(goal.budget_bytes, budget_bytes);
  tape_->set_goal(goal, tape_->offload_backend());
  tape_->aim_lower(level_bytes_ = budget_bytes);
  memory_.meter()->call_above(level_bytes_, weak_from_this());
}

void Step::join(const std::shared_ptr<ScopeState>& scope) {
  const Locked locked(*this);
  if (is_finished_ || std::ranges::find(scopes_, scope) != scopes_.end()) return;
  scopes_.push_back(scope);
  scope->begin(shared_from_this());
  if (scope->options().verify) tape_->start_verifying();
  const plan::Goal inner = scope->goal_on(device_);
  overflow_.add_scope(scope, inner.budget_bytes);
  const plan::Goal goal = tighter(tape_->goal(), inner);
  if (goal == tape_->goal()) return;
  tape_->set_goal(goal, scope->offload_backend());
  adopt_goal();
  if (auto plan = match_.plan_for(goal)) tape_->follow(std::move(plan), match_.is_exact());
}

void Step::set_dispatcher(std::weak_ptr<ScopeDispatcher> dispatcher) {
  const std::scoped_lock lock(lock_);
  dispatcher_ = std::move(dispatcher);
}

std::shared_ptr<ScopeDispatcher> Step::dispatcher() {
  const std::scoped_lock lock(lock_);
  return dispatcher_.lock();
}

// Forward.

Call Step::prepare(const OpRule& rule, const c10::OperatorHandle* op, Arguments arguments, CallSite& site) {
  site.module = current_module_path();  // before the step's lock, since it takes Python's
  const Locked locked(*this);
  memory_.close_last_operator(*tape_);
  tape_->collect_released(/*thorough=*/false, /*may_allocate=*/true);
  if (modules_.size() >= operators_at_last_look_ + kOperatorsBetweenLooksAtLimit) follow_limit();
  Call call = tape_->prepare(rule, op, arguments);
  note_new_operators(site.module, 0);
  site.first_op = static_cast<plan::OpId>(tape_->trace().ops.size());
  return call;
}

void Step::abandon(Call& call) {
  const Locked locked(*this);
  tape_->abandon(call);
}

void Step::commit(Call& call, const CallSite& site, Arguments results,
                  c10::ArrayRef<std::shared_ptr<PackedTensor>> saved) {
  const Locked locked(*this);
  int64_t peak_bytes = memory_.take_baseline_bytes();
  const std::vector<plan::Op>& ops = tape_->trace().ops;
  if (call.opaque != nullptr) {  // running it again would take what the operators inside it took
    for (size_t op = site.first_op; op < ops.size(); ++op)
      peak_bytes = std::max(peak_bytes, ops[op].baseline.forward_bytes);
    tape_->collect_released(/*thorough=*/false, /*may_allocate=*/false);
  }
  // Backward's baselines are only a guess until forward ends.
  const int64_t gradient_bytes = largest_bytes(results);
  const plan::Op measured{.workspace_bytes = std::max<int64_t>(peak_bytes - tape_->baseline_bytes(), 0),
                          .baseline = {peak_bytes, gradient_bytes, peak_bytes + gradient_bytes}};
  c10::SmallVector<Tape::Saved*, 4> entries;
  for (const auto& tensor : saved) entries.push_back(&tensor->entry);
  plan::OpId op = plan::kNone;
  try {
    op = tape_->commit(call, results, entries, measured);
  } catch (...) {  // out of memory for a copy, before anything was saved
    std::ranges::for_each(saved, &PackedTensor::abandon);
    tape_->abandon(call);
    throw;
  }
  for (const auto& tensor : saved) {
    lifetime_.add_saved(tensor->bind(shared_from_this(), tape_->saved_records()[tensor->entry.id],
                                     is_saved_as_input(tensor->entry.tensor, call, results)));
  }
  memory_.after_forward(*tape_, op, results);
  if (call.begins_checkpoint) {
    memory_.begin_checkpoint();
  } else if (has_saved_tensor_hook()) {
    memory_.add_to_checkpoint(call.bytes_saved_elsewhere);
  }
  note_new_operators(site.module, gradient_flags_of(call.arguments));
  forward_ = Forward::kOpen;
  backward_ = Backward::kUnplanned;
  waiting_bytes_at_last_sweep_ = std::numeric_limits<int64_t>::max();
}

void Step::note_new_operators(const ModulePath& module, size_t gradient_flags) {
  const plan::Trace& trace = tape_->trace();
  if (modules_.size() == trace.ops.size()) return;
  while (modules_.size() < trace.ops.size()) {
    match_.add_operator(trace, tape_->name_of(static_cast<plan::OpId>(modules_.size())), gradient_flags);
    modules_.push_back(module);
  }
  lifetime_.set_operator_count(std::ssize(trace.ops));
  // Until something is saved there is nothing to decide, and the sizes so far may not tell steps apart.
  if (!lifetime_.has_saved() || is_finished_ || !match_.advance(tape_->goal())) return;
  is_known_ = match_.is_exact();
  tape_->follow(match_.plan_for(tape_->goal()), match_.is_exact());
}

void Step::add_gap_op() {
  memory_.after_forward(*tape_, tape_->add_gap_op(), {});
  note_new_operators(nullptr, 0);
}

bool Step::back_off() {
  const Locked locked(*this);
  if (is_finished_ || tape_->goal().kind != plan::Goal::Kind::kBudget) return false;
  const int64_t live_bytes = memory_.live_bytes();
  const auto lower_bytes = static_cast<int64_t>((1 - kBackOffShare) * static_cast<double>(live_bytes));
  const int64_t level_bytes = std::clamp<int64_t>(lower_bytes, 1, tape_->goal().budget_bytes);
  has_backed_off_ = true;
  tape_->aim_lower(level_bytes);
  memory_.meter()->call_above(level_bytes, weak_from_this());
  tape_->collect_released(/*thorough=*/true, /*may_allocate=*/false);
  tape_->make_room(0);
  return memory_.live_bytes() < live_bytes;
}

// An error is kept until the scope is left, even if it is a backward inside the scope that ends forward.
void Step::close_forward() {
  forward_ = Forward::kChecked;
  reported_peak_bytes_ = memory_.peak_bytes();
  follow_limit();
  overflow_.measure_over_bytes();
  if (!has_budget_ || has_backed_off_ || !overflow_.raises()) return;
  // Forward may go on after a backward, as for a gradient penalty, and then needs more than it seemed to at first.
  const bool forward_counts = !lifetime_.has_run_backward() || budget_error_;
  // A step that has been through backward is judged by what happened then, which is better than any estimate.
  auto error = match_.is_exact() ? overflow_.check_known(match_, tape_->goal())
                                 : check_budget(*tape_, memory_, modules_, forward_counts, overflow_.options());
  if (!error && forward_counts && device_.is_cpu()) error = overflow_.check_limit();
  if (error && (!budget_error_ || error->needed_bytes > budget_error_->needed_bytes)) budget_error_ = std::move(error);
}

std::optional<BudgetError> Step::end_forward() {
  std::optional<Locked> locked(std::in_place, *this);
  const bool is_evaluation = !lifetime_.has_saved() && !is_finished_;
  if (forward_ == Forward::kOpen && !is_finished_) {
    memory_.close_last_operator(*tape_);
    tape_->collect_released(/*thorough=*/true, /*may_allocate=*/is_on_its_stream());
    tape_->finish_offloading();
    add_gap_op();
    close_forward();
  } else if (is_evaluation && overflow_.has_limit() && overflow_.measure_over_bytes() > 0) {
    reported_peak_bytes_ = memory_.peak_bytes();
    budget_error_ = overflow_.check_limit();
  }
  if (budget_error_) {
    finish_locked();
  } else if (const int64_t over_bytes = overflow_.over_bytes();
             is_evaluation && over_bytes > 0 && !overflow_.raises()) {
    locked.reset();  // no backward will come to give the warning
    std::optional<c10::WarningUtils::WarningHandlerGuard> handled;
    if (device_warning_handler != nullptr) handled.emplace(device_warning_handler);
    overflow_.warn(over_bytes, 0);
    return std::nullopt;
  }
  return std::exchange(budget_error_, std::nullopt);
}

Step::Stoppable::Stoppable(const Step* step) : outer_(std::exchange(stoppable_step, step)) {}

Step::Stoppable::~Stoppable() {
  stoppable_step = outer_;
}

BudgetError Step::stop(const OverLimit& over, std::string_view name) {
  const ModulePath module = current_module_path();  // before the step's lock, since it takes Python's
  const Locked locked(*this);
  reported_peak_bytes_ = memory_.peak_bytes();
  overflow_.measure_over_bytes();
  BudgetError error = overflow_.error_for(over, name_in_module(name, module));
  finish_locked();
  return error;
}

void Step::keep(const at::Tensor& tensor) {
  const Locked locked(*this);
  tape_->keep(tensor.storage());
}

void Step::end_block() {
  const Locked locked(*this);
  tape_->end_block();
}

bool Step::knows_history_of(const at::Tensor& tensor) {
  const Locked locked(*this);
  return tape_->knows_history_of(tensor.storage());
}

// Backward.

void Step::plan_backward() {
  tape_->collect_released(/*thorough=*/true, /*may_allocate=*/false);
  if (forward_ == Forward::kOpen && !is_finished_) {
    close_forward();
  } else {
    follow_limit();  // the program may have freed the last step's gradients or outputs since
  }
  if (const plan::Trace* const twin = match_.twin()) {  // an earlier step with the same operators and sizes
    MemoryProfile::copy_backward(*tape_, *twin);
  } else if (has_goal_) {
    memory_.estimate_backward(*tape_, MemoryProfile::Outlook::kStarted);
    // A guess that can't be met would make backward give up on the budget, although it may well fit.
    if (!tape_->backward_fits()) memory_.estimate_backward(*tape_, MemoryProfile::Outlook::kStartedLeast);
  }
  tape_->begin_backward();
  backward_ = Backward::kPlanned;
}

at::Tensor Step::unpack(SavedId id, bool is_recorded) {
  const Locked locked(*this);
  const BackwardId backward = current_backward();
  if (backward == BackwardId::kNone) {  // someone looks at `grad_fn._saved_self`
    at::Tensor tensor = tape_->unpack(id, /*is_last=*/false, is_recorded);
    tape_->check_replays();
    return tensor;
  }
  if (std::exchange(running_backward_, backward) != backward) {
    // The last tensor is released before the last gradient is made, so this also keeps the step alive until then.
    at_end_of_backward([self = shared_from_this()] { self->end_backward(); });
  }
  // To the budget, a backward that is recorded is more of the forward.
  if (!is_recorded) {
    if (!backward_has_chosen_inputs()) has_trained_ = true;
    if (backward_ == Backward::kUnplanned) plan_backward();
    if (const plan::OpId op = tape_->saved_records()[id].by; !memory_.is_in_backward_of(op)) {
      memory_.close_last_operator(*tape_);
      memory_.before_backward(*tape_, op);
      tape_->move_on_in_backward();
    }
  }
  return tape_->unpack(id, /*is_last=*/!backward_keeps_graph(), is_recorded);
}

void Step::end_backward() {
  int64_t over_bytes = 0;
  int64_t over_between_steps_bytes = 0;
  std::shared_ptr<OffloadBackend> offload;
  {
    const Locked locked(*this);
    running_backward_ = BackwardId::kNone;
    tape_->move_on_in_backward();
    if (!is_finished_ && backward_ == Backward::kPlanned) {
      lifetime_.note_backward();
      offload = tape_->offload_backend();
      memory_.close_last_operator(*tape_);
      memory_.after_backward();
      reported_peak_bytes_ = memory_.peak_bytes();
      over_between_steps_bytes = overflow_.end_backward(match_);
      over_bytes = overflow_.over_bytes();
      if (lifetime_.waiting_bytes() == 0) finish_locked();
      sweep_after_backward();
    }
    tape_->check_replays();
  }
  std::optional<c10::WarningUtils::WarningHandlerGuard> handled;
  if (!device_.is_cpu() && device_warning_handler != nullptr) handled.emplace(device_warning_handler);
  if (offload) offload->warn_if_full();
  if (has_budget_) overflow_.warn(over_bytes, over_between_steps_bytes);
}

void Step::on_autograd_release(SavedId id, int64_t bytes) noexcept {
  lifetime_.remove_saved(bytes);
  lock_.defer({.released = id});
  if (!lock_.try_lock()) return;
  const Locked locked(*this, std::adopt_lock);
  sweep_after_backward();
}

// Outputs that the loss didn't use keep a few saved tensors after backward. Nothing polls for dropped tensors then, so
// those few would keep every replay's inputs alive. A sweep is linear in the step, so one runs only whenever the saved
// bytes have halved.
void Step::sweep_after_backward() {
  if (forward_ == Forward::kOpen || running_backward_ != BackwardId::kNone || !lifetime_.is_graph_mostly_gone()) return;
  const int64_t waiting_bytes = lifetime_.waiting_bytes();
  if (waiting_bytes > waiting_bytes_at_last_sweep_ / 2) return;
  waiting_bytes_at_last_sweep_ = waiting_bytes;
  tape_->collect_released(/*thorough=*/true, /*may_allocate=*/false);
  tape_->forget_unsaved();
}

// What happens to memory.

void Step::handle_deferred_events() {
  while (lock_.has_deferred()) {
    for (DeferredEvent& event : lock_.take_deferred()) {
      if (event.written) {
        tape_->before_write(event.written, std::move(event.snapshot));
      } else {
        tape_->on_autograd_release(event.released);
      }
    }
  }
}

void Step::before_write(const c10::Storage& storage) {
  if (CallMonitor::postpones_write(*this, storage)) return;
  if (lock_.try_lock(kLongestWaitForLock)) {
    const Locked locked(*this, std::adopt_lock);
    tape_->before_write(storage);
  } else {
    lock_.defer({.written = storage, .snapshot = copy_storage(storage, 0, bytes_of(storage))});
  }
}

c10::Storage Step::snapshot_if_needed(const c10::Storage& storage) {
  if (!lock_.try_lock(kLongestWaitForLock)) return copy_storage(storage, 0, bytes_of(storage));
  const Locked locked(*this, std::adopt_lock);
  return tape_->needs_contents_of(storage) ? copy_storage(storage, 0, bytes_of(storage)) : c10::Storage();
}

void Step::after_write(const c10::Storage& storage, c10::Storage snapshot) {
  lock_.defer({.written = storage, .snapshot = std::move(snapshot)});
}

void Step::on_pressure(int64_t bytes) {
  if (is_locked_by_this_thread()) {
    tape_->make_room(bytes);
  } else if (lock_.try_lock()) {
    const Locked locked(*this, std::adopt_lock);
    tape_->collect_released(/*thorough=*/false, /*may_allocate=*/false);
    tape_->make_room(bytes);
    if (stoppable_step == this && overflow_.must_stop(bytes) && !at::in_parallel_region()) {
      trim_malloc();
      follow_limit();
      if (overflow_.must_stop(bytes)) throw OverLimit(memory_.live_bytes() + bytes);
    }
  }
}

// The end.

Report Step::report() {
  const Locked locked(*this);
  return make_current_report(forward_ == Forward::kOpen ? memory_.peak_bytes() : reported_peak_bytes_);
}

Report Step::make_current_report(int64_t peak_bytes) const {
  Report report = make_report(*tape_, modules_, peak_bytes);
  if (overflow_.has_limit()) report.stats.over_budget_bytes = overflow_.over_bytes();
  return report;
}

void Step::finish() {
  if (!tape_) return;
  const Locked locked(*this);
  finish_locked();
}

void Step::finish_locked() {
  if (is_finished_.exchange(true)) return;
  memory_.stop();
  overflow_.end_step();
  note_new_operators(nullptr, 0);

  const auto report = std::make_shared<const Report>(make_current_report(reported_peak_bytes_));
  for (const auto& scope : scopes_) scope->end(*this, report);
  plan::Trace measured = lifetime_.has_run_backward() ? memory_.measured(*tape_) : plan::Trace();
  if (log_entry_) log_entry_->set_value({report, measured, tape_->trace()});
  if (lifetime_.has_run_backward() && !budget_error_)
    scopes_.front()->plans().add(match_.signatures(), std::move(measured));
}

}  // namespace slimgrad::detail
