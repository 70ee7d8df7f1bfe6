// A step's backward: planning it, bringing back what was saved, and letting go afterwards.
#include "scope/step.h"

namespace slimgrad::detail {

void Step::plan_backward() {
  tape_->collect_released(/*thorough=*/tape_->is_search_due(), /*may_allocate=*/false);
  if (forward_ == Forward::kOpen && !is_finished_) {
    close_forward();
  } else {
    follow_limit();  // the program may have freed the last step's gradients or outputs since
    memory_.check_assumption(*tape_);
  }
  if (const plan::Trace* const twin = match_.twin()) {  // an earlier step with the same operators and sizes
    MemoryProfile::copy_backward(*tape_, *twin);
  } else if (has_goal_) {
    memory_.follow(std::nullopt);
    // An estimate takes time linear in the step, which may have thousands of small backwards in its forward.
    if (tape_->is_budget_check_due() || !backward_has_chosen_inputs()) {
      memory_.estimate_backward(*tape_, MemoryProfile::Outlook::kStarted);
      // A guess that can't be met would make backward give up on the budget, although it may well fit.
      if (!tape_->backward_fits()) {
        memory_.estimate_backward(*tape_, MemoryProfile::Outlook::kStartedLeast);
        if (!tape_->backward_fits()) tape_->catch_up();
      }
    }
  }
  memory_.observe(false);
  tape_->begin_backward();
  backward_ = Backward::kPlanned;
}

at::Tensor Step::unpack(SavedId id, bool is_recorded) {
  if (is_probing() && is_locked_by_this_thread()) {
    auto [tensor, stand_in_bytes] = tape_->peek(id, probe_takes_zeros_as_indices());
    note_stand_in_for_probe(stand_in_bytes);
    return tensor;
  }
  const Locked locked(*this);
  throw_deferred_error();
  const BackwardId backward = current_backward();
  if (backward == BackwardId::kNone) {  // someone looks at `grad_fn._saved_self`
    at::Tensor tensor = tape_->unpack(id, /*is_last=*/false, is_recorded);
    tape_->check_replays();
    return tensor;
  }
  if (std::exchange(running_backward_, backward) != backward) {
    if (is_muted_) listen_for_pressure();
    // A forecast takes saved tensors to be freed as backward passes them, so a graph that is retained must be measured.
    has_retained_graph_ = has_retained_graph_ || (has_goal_ && backward_keeps_graph());
    if (has_retained_graph_) memory_.follow(std::nullopt);
    if (retaining_backward_count_ > 0 && backward_ == Backward::kPlanned && !is_recorded) tape_->begin_later_backward();
    ++backward_count_;
    if (backward_keeps_graph()) ++retaining_backward_count_;
    // The last tensor is released before the last gradient is made, so this also keeps the step alive until then.
    at_end_of_backward([self = shared_from_this()] { self->end_backward(); });
  }
  // To the budget, a backward that is recorded is more of the forward.
  if (!is_recorded) {
    if (!backward_has_chosen_inputs()) has_trained_ = true;
    if (backward_ == Backward::kUnplanned) plan_backward();
    if (const plan::OpId op = tape_->saved_records()[id].by; !memory_.is_in_backward_of(op)) {
      memory_.close_last_operator(*tape_);
      memory_.assume_backward(*tape_, op);
      memory_.before_backward(*tape_, op);
      tape_->move_on_in_backward();
    }
  }
  return fetch(id, /*is_last=*/!backward_keeps_graph(), is_recorded);
}

// A replay that fails leaves the tape as it was, so it can be tried again with more room.
at::Tensor Step::fetch(SavedId id, bool is_last, bool is_recorded) {
  while (true) {
    try {
      return tape_->unpack(id, is_last, is_recorded);
    } catch (const c10::OutOfMemoryError&) {
      const bool is_value = tape_->saved_records()[id].form == SavedRecord::Form::kValue;
      if (device_.is_cpu() || !is_value || !aim_lower()) throw;
    }
  }
}

void Step::end_backward() {
  int64_t over_bytes = 0;
  int64_t over_between_steps_bytes = 0;
  std::shared_ptr<OffloadBackend> offload;
  {
    const Locked locked(*this);
    running_backward_ = BackwardId::kNone;
    tape_->notice_end_of_node();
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
    throw_deferred_error();
  }
  std::optional<c10::WarningUtils::WarningHandlerGuard> handled;
  if (!device_.is_cpu() && device_warning_handler != nullptr) handled.emplace(device_warning_handler);
  if (offload) offload->warn_if_full();
  if (has_budget_) overflow_.warn(over_bytes, over_between_steps_bytes);
}

void Step::on_autograd_release(SavedId id, int64_t bytes) noexcept {
  lifetime_.remove_saved(bytes);
  // The owner of the lock may have looked for events just before this one is left, hence the second try.
  const bool is_free = lock_.try_lock();
  if (!is_free) lock_.defer({.released = id});
  if (!is_free && !lock_.try_lock()) return;
  const Locked locked(*this, std::adopt_lock);
  const int64_t own_bytes = tape_->own_bytes();
  if (is_free) tape_->on_autograd_release(id);
  if (memory_.is_in_backward_of(tape_->saved_records()[id].by)) {
    if (device_.is_cpu()) memory_.note_freed_by_node(own_bytes - tape_->own_bytes());
    memory_.after_node(*tape_);
  }
  sweep_after_backward();
}

// Outputs that the loss didn't use keep a few saved tensors after backward. Nothing polls for dropped tensors then, so
// those few would keep every replay's inputs alive. A sweep is linear in the step, so one runs only whenever the saved
// bytes have halved.
void Step::sweep_after_backward() {
  if (!is_idle() || !lifetime_.is_graph_mostly_gone()) return;
  const int64_t waiting_bytes = lifetime_.waiting_bytes();
  if (waiting_bytes > waiting_bytes_at_last_sweep_ / 2) return;
  waiting_bytes_at_last_sweep_ = waiting_bytes;
  tape_->collect_released(/*thorough=*/true, /*may_allocate=*/false);
  tape_->forget_unsaved();
}

}  // namespace slimgrad::detail
