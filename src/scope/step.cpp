#include "scope/step.h"

#include <ATen/Parallel.h>

#include "plan/liveness.h"
#include "plan/planner.h"
#include "scope/call_monitor.h"
#include "scope/state.h"

namespace slimgrad::detail {
namespace {

constexpr double kBackOffShare = 0.125;
constexpr auto kLongestWaitForLock = std::chrono::milliseconds(50);
constexpr double kLeastBudgetChangeShare = 1.0 / 32;
constexpr double kGrowthWhileMuted = 1.0 / 16;
// See Note [Steps that are not measured].
constexpr int64_t kStepsAlwaysMeasured = 8;
constexpr double kMarginShare = 1.0 / 256;
constexpr int64_t kMostMarginBytes = 4_MiB;
constexpr double kToleranceShareWithoutBudget = 1.0 / 32;

thread_local const Step* stoppable_step = nullptr;

}  // namespace

Step::Locked::Locked(Step& step, std::unique_lock<StepLock> lock)
    : step_(step), lock_(std::move(lock)), trusted_(step.as_listener_) {
  step_.memory_.end_programs_turn(step_.tape_->own_bytes());
  step_.handle_deferred_events();
}

Step::Locked::~Locked() {
  step_.handle_deferred_events();
  step_.memory_.end_tapes_turn();
}

Step::Step(const std::shared_ptr<ScopeState>& scope, c10::Device device, bool is_sibling)
    : device_(device), is_sibling_(is_sibling), scopes_{scope}, memory_(device), plans_(scope->plans(device)) {
  if (!is_capturing(device)) stream_ = current_stream(device);
}

std::shared_ptr<Step> Step::start(const std::shared_ptr<ScopeState>& scope, c10::Device device, bool is_sibling) {
  const plan::Goal goal = scope->goal_on(device);
  std::shared_ptr<Step> step(new Step(scope, device, is_sibling));
  step->as_listener_ = step;
  step->tape_.emplace(Tape::Options{device, goal, scope->offload_backend(), scope->options().verify,
                                    [self = step.get()] { return self->memory_.live_bytes_of(*self->tape_); }, step});
  step->is_exact_ = scope->options().exact;
  step->overflow_.add_scope(scope, goal.budget_bytes);
  step->memory_.leave_out_gradients_of(scope->weights_with_paged_gradients());
  step->adopt_goal();
  if (const int64_t bytes = step->plans_.take_aim_bytes(); bytes > 0 && bytes < goal.budget_bytes) step->aim_at(bytes);
  step->add_gap_op();  // a placeholder, to carry the memory that is used before the first recorded operator
  if (c10::GradMode::is_enabled()) step->forward_ = Forward::kOpen;
  scope->begin(step);
  step->log_entry_ = StepLog::enrol(step);
  return step;
}

Step::~Step() {
  finish();
}

void Step::join(const std::shared_ptr<ScopeState>& scope) {
  const Locked locked(*this);
  if (is_finished_ || std::ranges::find(scopes_, scope) != scopes_.end()) return;
  scopes_.push_back(scope);
  scope->begin(shared_from_this());
  if (scope->options().exact) is_exact_ = true;
  if (scope->options().verify) tape_->start_verifying();
  const plan::Goal inner = scope->goal_on(device_);
  overflow_.add_scope(scope, inner.budget_bytes);
  memory_.leave_out_gradients_of(scope->weights_with_paged_gradients());
  const plan::Goal goal = tighter(tape_->goal(), inner);
  if (goal == tape_->goal()) return;
  tape_->set_goal(goal, scope->offload_backend());
  adopt_goal();
  follow_match();
}

void Step::set_dispatcher(std::weak_ptr<ScopeDispatcher> dispatcher) {
  const std::scoped_lock lock(lock_);
  dispatcher_ = std::move(dispatcher);
}

std::shared_ptr<ScopeDispatcher> Step::dispatcher() {
  const std::scoped_lock lock(lock_);
  return dispatcher_.lock();
}

// What the step aims for.

void Step::adopt_goal() {
  const plan::Goal& goal = tape_->goal();
  has_goal_ = goal.kind != plan::Goal::Kind::kFree;
  has_budget_ = goal.budget_bytes > 0;
  level_bytes_ = stated_bytes_ = goal.budget_bytes;
  listen_for_pressure();
}

void Step::listen_for_pressure() {
  is_muted_ = false;
  if (!has_goal_ || memory_.meter() == nullptr) return;
  memory_.meter()->call_above(tape_->goal().kind == plan::Goal::Kind::kBudget ? level_bytes_ : 0, weak_from_this());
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
  listen_for_pressure();
}

void Step::follow_match() {
  match_.give_up_if_worse_than_none(tape_->goal());
  is_known_ = match_.is_exact();
  tape_->follow(match_.plan_for(tape_->goal()), match_.is_exact());
  if (!device_.is_cpu()) memory_.follow(has_retained_graph_ ? std::nullopt : find_precedent());
}

std::optional<MemoryProfile::Precedent> Step::find_precedent() const {
  const std::shared_ptr<CachedTrace>& cached = match_.best();
  if (!cached || log_entry_ || has_backed_off_) return std::nullopt;
  const plan::Goal& goal = tape_->goal();
  const auto proof = match_.is_exact() ? cached->proof_for(goal) : nullptr;
  if (!has_goal_ && (proof || (!match_.is_exact() && plans_.measured_steps() >= kStepsAlwaysMeasured))) {
    return MemoryProfile::Precedent{.peak_bytes = proof ? proof->peak_bytes : 0};
  }
  if (!proof) return std::nullopt;
  return MemoryProfile::Precedent{
      .trace = {cached, &cached->trace},
      .baselines = {proof, &proof->baselines},
      .peak_bytes = proof->peak_bytes,
      .margin_bytes = proof->margin_bytes,
      .tolerance_bytes = has_budget_ ? goal.budget_bytes - proof->peak_bytes
                                     : plan::share_of(proof->peak_bytes, kToleranceShareWithoutBudget)};
}

bool Step::back_off() {
  const Locked locked(*this);
  return aim_lower();
}

void Step::aim_at(int64_t bytes) {
  has_backed_off_ = true;
  tape_->aim_lower(level_bytes_ = bytes);
  listen_for_pressure();
}

bool Step::aim_lower() {
  if (is_finished_ || tape_->goal().kind != plan::Goal::Kind::kBudget) return false;
  has_run_out_ = true;
  memory_.follow(std::nullopt);
  const int64_t live_bytes = memory_.live_bytes();
  aim_at(std::clamp<int64_t>(plan::share_of(live_bytes, 1 - kBackOffShare), 1, tape_->goal().budget_bytes));
  tape_->collect_released(/*thorough=*/true, /*may_allocate=*/false);
  tape_->make_room(0);
  return memory_.live_bytes() < live_bytes;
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
  if (!lock_.try_lock(kLongestWaitForLock)) {
    return lock_.defer({.written = storage, .snapshot = copy_storage(storage, 0, bytes_of(storage))});
  }
  const Locked locked(*this, std::adopt_lock);
  if (!is_idle() || !lifetime_.has_run_backward()) return tape_->before_write(storage);
  // Without a budget, the copies may take what evicting has saved.
  const int64_t room_bytes =
      has_budget_ ? tape_->goal().budget_bytes - std::max(memory_.live_bytes(), tape_->old_weight_bytes())
                  : tape_->missing_bytes() - tape_->old_weight_bytes();
  tape_->before_late_write(storage, room_bytes, /*only_if_seen=*/!has_budget_ || !overflow_.raises());
}

c10::Storage Step::snapshot_if_needed(const c10::Storage& storage) {
  if (!lock_.try_lock(kLongestWaitForLock)) return copy_storage(storage, 0, bytes_of(storage));
  const Locked locked(*this, std::adopt_lock);
  return tape_->needs_contents_of(storage) ? copy_storage(storage, 0, bytes_of(storage)) : c10::Storage();
}

void Step::after_write(const c10::Storage& storage, c10::Storage snapshot) {
  lock_.defer({.written = storage, .snapshot = std::move(snapshot)});
}

Step::Stoppable::Stoppable(const Step* step) : outer_(std::exchange(stoppable_step, step)) {}

Step::Stoppable::~Stoppable() {
  stoppable_step = outer_;
}

void Step::on_pressure(int64_t bytes) {
  if (is_locked_by_this_thread()) return hide_from_probe([&] { make_room(bytes); });
  if (!lock_.try_lock()) return;
  const Locked locked(*this, std::adopt_lock);
  const int64_t live_bytes = memory_.live_bytes();
  if (has_budget_) memory_.follow(std::nullopt);  // a precedent would have left room
  if (running_backward_ == BackwardId::kNone) {
    if (has_budget_) tape_->give_up_old_weights(/*only_if_seen=*/!overflow_.raises());
  } else if (running_backward_ == current_backward() && backward_ == Backward::kPlanned &&
             tape_->notice_end_of_node()) {
    memory_.after_node(*tape_);
  }
  tape_->collect_released(/*thorough=*/false, /*may_allocate=*/false);
  make_room(bytes);
  // Each of many separately slimmed blocks would otherwise hear of every allocation of the blocks after it.
  const bool is_waiting = is_idle() || (forward_ == Forward::kChecked && lifetime_.waiting_bytes() == 0);
  if (is_waiting && !is_finished_ && !overflow_.has_limit() && memory_.live_bytes() >= live_bytes) {
    is_muted_ = true;
    memory_.meter()->call_above(plan::share_of(live_bytes + bytes, 1 + kGrowthWhileMuted), weak_from_this());
  }
  if (stoppable_step == this && overflow_.must_stop(bytes) && !at::in_parallel_region()) {
    trim_malloc();
    follow_limit();
    if (overflow_.must_stop(bytes)) throw OverLimit(memory_.live_bytes() + bytes);
  }
}

// An accelerator's meter calls from an observer of the dispatcher, and PyTorch only logs what an observer throws.
void Step::make_room(int64_t bytes) {
  try {
    tape_->make_room(bytes, /*is_for_probe=*/is_probing());
  } catch (...) {
    if (device_.is_cpu()) throw;
    if (!deferred_error_) deferred_error_ = std::current_exception();
  }
}

void Step::throw_deferred_error() {
  if (deferred_error_) std::rethrow_exception(std::exchange(deferred_error_, nullptr));
}

// The end.

Report Step::report() {
  const Locked locked(*this);
  return make_current_report(forward_ == Forward::kOpen ? memory_.peak_bytes() : reported_peak_bytes_);
}

Report Step::make_current_report(int64_t peak_bytes) const {
  Report report = make_report(*tape_, modules_, peak_bytes);
  report.stats.tiled_bytes = tiles_->tiled_bytes;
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
  note_new_operators();

  const auto report = std::make_shared<const Report>(make_current_report(reported_peak_bytes_));
  for (const auto& scope : scopes_) scope->end(*this, report);
  const bool repeats = backward_count_ > 1 && retaining_backward_count_ > 0;
  tape_->set_backwards({.repeat = repeats,
                        .last_retains_graph = retaining_backward_count_ > (repeats ? 1 : 0),
                        .left_behind = repeats ? tape_->left_behind() : std::vector<bool>()});
  const auto measured = lifetime_.has_run_backward() ? memory_.measured(*tape_) : std::vector<plan::Baseline>();
  if (log_entry_) {
    plan::Trace trace = measured.empty() ? plan::Trace() : tape_->trace();
    for (size_t op = 0; op < measured.size(); ++op) trace.ops[op].baseline = measured[op];
    std::optional<int64_t> tiled_bytes;
    if (!measured.empty()) {
      const int64_t exact_bytes =
          plan::least_first_budget(trace, {.kind = plan::Goal::Kind::kBudget, .budget_bytes = 1});
      tiled_bytes = least_tiled_budget(trace, memory_.tile_roles(), exact_bytes);
    }
    log_entry_->set_value({report, std::move(trace), std::move(expected_for_log_), tiled_bytes});
  }
  if (measured.empty() || budget_error_) return;
  if (has_run_out_) plans_.remember_aim(reported_peak_bytes_);
  if (memory_.has_assumed() && report->stats.over_budget_bytes > 0 && match_.twin() != nullptr) {
    match_.best()->refute_proof();
  }
  if (memory_.is_assumed()) return;
  if (!device_.is_cpu() && match_.twin() != nullptr) {
    const bool has_fit =
        report->stats.over_budget_bytes == 0 && !has_backed_off_ && !memory_.has_assumed() && !has_retained_graph_;
    const CachedTrace::Proof proof{
        reported_peak_bytes_, memory_.repeatable(*tape_),
        std::min(plan::share_of(tape_->goal().budget_bytes, kMarginShare), kMostMarginBytes)};
    match_.best()->set_proof(has_fit ? std::make_shared<const CachedTrace::Proof>(proof) : nullptr);
  }
  plans_.add(match_.signatures(), tape_->trace(), measured, modules_, reported_peak_bytes_);
}

}  // namespace slimgrad::detail
