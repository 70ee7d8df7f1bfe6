// A step's forward: recording calls, and checking the budget when the scope is left.
#include <bit>

#include "budget/budget_check.h"
#include "plan/liveness.h"
#include "scope/packed_tensor.h"
#include "scope/state.h"
#include "scope/step.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kOperatorsBetweenLooksAtLimit = 256;
constexpr double kGrowthBetweenEstimates = 1.125;

int64_t largest_bytes(Arguments values) {
  int64_t bytes = 0;
  for_each_tensor(values,
                  [&](const at::Tensor& tensor) { bytes = std::max(bytes, is_plain(tensor) ? bytes_of(tensor) : 0); });
  return bytes;
}

TrainedInputs trained_inputs_of(Arguments arguments) {
  TrainedInputs inputs;
  for_each_tensor(arguments, [&](const at::Tensor& input) {
    if (!input.requires_grad()) return;
    const at::TensorBase& base = input.is_view() ? input._base() : input;
    const bool is_leaf = base.is_leaf();
    inputs.gradient_flags = 2 * inputs.gradient_flags + (is_leaf && identity_of(base)->grad().defined() ? 1 : 0);
    if (is_leaf) inputs.weights += reinterpret_cast<uintptr_t>(identity_of(base));
  });
  return inputs;
}

/// Whether autograd, on its own, would have saved the very tensor and not a detached one.
bool is_saved_as_input(const at::Tensor& tensor, const Call& call, Arguments results) {
  const auto is_written = [&](size_t index) { return is_argument(tensor, call.arguments[index]); };
  return is_argument(tensor, call.arguments) && !is_argument(tensor, results) &&
         std::ranges::none_of(call.rule.declared_writes, is_written);
}

}  // namespace

Call Step::prepare(const OpRule& rule, const c10::OperatorHandle* op, Arguments arguments, CallSite& site) {
  const Locked locked(*this);
  throw_deferred_error();
  if (is_muted_) listen_for_pressure();
  memory_.close_last_operator(*tape_);
  tape_->collect_released(/*thorough=*/false, /*may_allocate=*/true);
  probe_latest();
  if (modules_.size() >= operators_at_last_look_ + kOperatorsBetweenLooksAtLimit) follow_limit();
  memory_.observe(false);
  memory_.assume_forward(*tape_);
  Call call = tape_->prepare(rule, op, arguments);
  note_new_operators();
  site.first_op = static_cast<plan::OpId>(tape_->trace().ops.size());
  return call;
}

void Step::probe_latest() {
  if (has_budget_ && !is_finished_ && !match_.is_exact() && !is_in_backward() && running_backward_ == BackwardId::kNone)
    memory_.probe_latest(*tape_);
}

void Step::abandon(Call& call) {
  const Locked locked(*this);
  tape_->abandon(call);
}

void Step::commit(Call& call, const CallSite& site, Arguments results,
                  c10::ArrayRef<std::shared_ptr<PackedTensor>> saved) {
  if (const Locked locked(*this); commit_locked(call, site, results, saved)) return;
  const ModulePath module = current_module_path();  // outside the step's lock, since it takes Python's
  const std::scoped_lock lock(lock_);
  for (; named_operators_ < modules_.size(); ++named_operators_) modules_[named_operators_] = module;
}

// Returns whether it could copy the names of the new operators' modules from an earlier step.
bool Step::commit_locked(Call& call, const CallSite& site, Arguments results,
                         c10::ArrayRef<std::shared_ptr<PackedTensor>> saved) {
  int64_t peak_bytes = memory_.take_baseline_bytes();
  const std::vector<plan::Op>& ops = tape_->trace().ops;
  if (call.opaque != nullptr) {  // running it again would take what the operators inside it took
    for (size_t op = site.first_op; op < ops.size(); ++op)
      peak_bytes = std::max(peak_bytes, ops[op].baseline.forward_bytes);
    tape_->collect_released(/*thorough=*/false, /*may_allocate=*/false);
  }
  // Backward's baselines are only a guess until forward ends.
  const int64_t gradient_bytes = largest_bytes(results);
  const plan::Op measured{.workspace_bytes = memory_.workspace_bytes(*tape_, peak_bytes),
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

  // Under someone else's hooks, a formula's unpacking would run their code.
  const bool is_under_hooks = has_saved_tensor_hook();
  const bool may_probe = has_budget_ && call.rule.is_builtin && !is_under_hooks && !is_in_backward();
  memory_.after_forward(*tape_, op, &call, results, may_probe ? &site.graph : nullptr);
  if (call.begins_checkpoint) {
    memory_.begin_checkpoint();
  } else if (is_under_hooks) {
    memory_.add_to_checkpoint(call.bytes_saved_elsewhere);
  }
  note_new_operators(trained_inputs_of(call.arguments));
  if (!has_goal_) small_loop_.add(call.rule, call.arguments, results);
  forward_ = Forward::kOpen;
  backward_ = Backward::kUnplanned;
  backward_count_ = retaining_backward_count_ = 0;
  waiting_bytes_at_last_sweep_ = std::numeric_limits<int64_t>::max();

  if (has_label() || !match_.has_same_modules()) return false;
  for (; named_operators_ < modules_.size(); ++named_operators_) {
    modules_[named_operators_] = match_.best()->modules[named_operators_];
  }
  return true;
}

void Step::note_new_operators(const TrainedInputs& inputs) {
  const plan::Trace& trace = tape_->trace();
  if (modules_.size() == trace.ops.size()) return;
  while (modules_.size() < trace.ops.size()) {
    match_.add_operator(trace, tape_->name_of(static_cast<plan::OpId>(modules_.size())), inputs);
    modules_.emplace_back();
  }
  lifetime_.set_operator_count(std::ssize(trace.ops));
  // Until something is saved there is nothing to decide, and the sizes so far may not tell steps apart.
  if (lifetime_.has_saved() && !is_finished_ && match_.advance(tape_->goal())) follow_match();
}

void Step::add_gap_op() {
  memory_.after_forward(*tape_, tape_->add_gap_op());
  note_new_operators();
  named_operators_ = modules_.size();
}

void Step::note_skipped(Arguments results) {
  if (!SmallLoop::has_large(results)) return;
  const Locked locked(*this);
  small_loop_.end();
}

tiles::Room Step::room_for_tiles(bool counts_saved) {
  const std::scoped_lock lock(lock_);
  tiles::Room room{stated_bytes_, 0, tiles_};
  // What a limit leaves differs a little from run to run, which must not change the tiles.
  if (overflow_.has_limit())
    room.budget_bytes = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(stated_bytes_)));
  if (!counts_saved) return room;
  for (const plan::Value& value : tape_->trace().values) room.saved_bytes += value.saved_by.empty() ? 0 : value.bytes;
  return room;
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

// The end of forward.

std::optional<BudgetError> Step::check_budget(bool forward_counts) {
  // A step that has been through backward is judged by what happened then, which is better than any estimate.
  if (match_.is_exact()) return overflow_.check_known(match_, tape_->goal());
  // The losses that a model returns are usually summed. A block can hold that sum, so it has a reason to leave them
  // apart.
  const auto& similar = match_.best();
  memory_.expect_backward_for_each_loss(similar ? similar->trace.backwards.repeat : !scopes_.front()->wraps_model());
  const auto may_fit = [&] {
    return may_fit_budget(*tape_, memory_, forward_counts, scopes_.front()->has_trained(), is_on_its_stream());
  };
  if (may_fit() || (tape_->give_up_old_weights(/*only_if_seen=*/false) && may_fit())) return std::nullopt;
  return budget_error(*tape_, memory_, modules_, overflow_.options());
}

// An estimate takes time linear in the step, so among many calls it is made only whenever the step has grown by a
// share.
void Step::note_expected_for_log() {
  const std::vector<plan::Op>& ops = tape_->trace().ops;
  if (std::ssize(ops) <= plan::share_of(std::ssize(expected_for_log_), kGrowthBetweenEstimates)) return;
  memory_.estimate_backward(*tape_, MemoryProfile::Outlook::kLeast);
  expected_for_log_ = expected_baselines(tape_->trace(), modules_);
}

// An error is kept until the scope is left, even if it is a backward inside the scope that ends forward.
void Step::close_forward() {
  forward_ = Forward::kChecked;
  memory_.check_assumption(*tape_);
  reported_peak_bytes_ = memory_.peak_bytes();
  follow_limit();
  overflow_.measure_over_bytes();
  if (log_entry_) note_expected_for_log();
  if (!has_budget_ || has_backed_off_ || !overflow_.raises()) return;
  // Forward may go on after a backward, as for a gradient penalty, and then needs more than it seemed to at first.
  const bool forward_counts = !lifetime_.has_run_backward() || budget_error_;
  auto error = check_budget(forward_counts);
  if (!error && forward_counts && device_.is_cpu()) error = overflow_.check_limit();
  if (error && (!budget_error_ || error->needed_bytes > budget_error_->needed_bytes)) budget_error_ = std::move(error);
}

std::optional<BudgetError> Step::end_forward() {
  std::optional<Locked> locked(std::in_place, *this);
  throw_deferred_error();
  const bool is_evaluation = !lifetime_.has_saved() && !is_finished_;
  if (forward_ == Forward::kOpen && !is_finished_) {
    memory_.close_last_operator(*tape_);
    // Searching all that the program holds, at each of many calls, would make a step quadratic.
    tape_->collect_released(/*thorough=*/tape_->is_search_due(), /*may_allocate=*/is_on_its_stream());
    if (is_on_its_stream()) probe_latest();
    tape_->finish_offloading();
    memory_.assume_forward(*tape_);
    add_gap_op();
    close_forward();
    memory_.observe(has_budget_);
  } else if (skips_small_loop() && !is_finished_) {
    reported_peak_bytes_ = memory_.peak_bytes();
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

BudgetError Step::stop(const OverLimit& over, std::string_view name) {
  const ModulePath module = current_module_path();  // before the step's lock, since it takes Python's
  const Locked locked(*this);
  reported_peak_bytes_ = memory_.peak_bytes();
  overflow_.measure_over_bytes();
  BudgetError error = overflow_.error_for(over, name_in_module(name, module));
  finish_locked();
  return error;
}

}  // namespace slimgrad::detail
