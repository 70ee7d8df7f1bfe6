#include "budget/memory_profile.h"

#include "memory/accelerator_meter.h"
#include "plan/liveness.h"
#include "torch/autograd_state.h"
#include "torch/forward_state.h"
#include "torch/interpreter.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kAssumptionsBetweenReadings = 64;
// Looking at every storage that the program holds before each operator is quick up to this many.
constexpr size_t kMostStoragesWhenAssumed = 512;
// A node is probed if it may take this share of the room that the budget leaves it, or in a refused step, of the peak.
constexpr double kProbedShareOfRoom = 0.5;
constexpr double kProbedShareOfPeak = 1.0 / 16;
// A step that fills its budget may have a backward in which nothing is left to evict, so smaller nodes matter too.
constexpr double kProbedShareOfFullBudget = 1.0 / 8;
// A loss holds this many tensors of its input's size, and so do a few more calls of a model.
constexpr int64_t kResultsInLoss = 4;
constexpr int64_t kResultsInMoreCalls = 6;

}  // namespace

MemoryProfile::MemoryProfile(c10::Device device)
    : meter_(Meter::start(device, Meter::OtherThreads::kIgnored)),
      reserve_bytes_(device.is_cpu() ? 0 : kEvictionBytes) {}

// See Note [Steps that are not measured].

void MemoryProfile::follow(std::optional<Precedent> precedent) {
  if (!meter_ || distrusts_precedents_ || (!precedent && !precedent_)) return;
  if (precedent && !precedent_) assumed_baseline_bytes_ = live_bytes();
  precedent_ = std::move(precedent);
  has_assumed_ = true;
  meter_->set_observing(!precedent_);
}

void MemoryProfile::assume(const Tape& tape, int64_t baseline_bytes) {
  assumed_baseline_bytes_ = baseline_bytes;
  if (++assumptions_ % kAssumptionsBetweenReadings == 0) check_assumption(tape);
}

void MemoryProfile::assume_forward(Tape& tape) {
  if (!precedent_ || !precedent_->trace) return;
  if (tape.program_storage_count() > kMostStoragesWhenAssumed) return follow(std::nullopt);
  // A value that has been released and not yet noticed would be memory that the baselines don't include.
  tape.collect_released(/*thorough=*/true, /*may_allocate=*/false);
  const size_t next = tape.trace().ops.size();
  if (next >= precedent_->baselines->size()) return follow(std::nullopt);
  assume(tape, (*precedent_->baselines)[next].forward_bytes);
  tape.make_room(0);
}

void MemoryProfile::assume_backward(const Tape& tape, plan::OpId op) {
  if (!precedent_ || !precedent_->trace) return;
  assume(tape, (*precedent_->baselines)[op].waiting_bytes);
  // The precedent may have freed older tensors by now, as zero_grad() does. Prefetching fills whatever room seems to be
  // left, so no difference is tolerated.
  if (!in_backward_ && tape.goal().budget_bytes > 0 && live_bytes() > live_bytes_of(tape)) follow(std::nullopt);
}

int64_t MemoryProfile::workspace_bytes(const Tape& tape, int64_t peak_bytes) const {
  const size_t op = tape.trace().ops.size();
  const bool is_known = precedent_ && precedent_->trace && op < precedent_->trace->ops.size();
  return is_known ? precedent_->trace->ops[op].workspace_bytes
                  : std::max<int64_t>(peak_bytes - tape.baseline_bytes(), 0);
}

void MemoryProfile::check_assumption(const Tape& tape) {
  if (!meter_ || !precedent_) return;
  peak_bytes_ = std::max({peak_bytes_, meter_->take_peak_bytes(), precedent_->peak_bytes});
  if (!precedent_->trace || live_bytes() <= live_bytes_of(tape) + precedent_->tolerance_bytes) return;
  follow(std::nullopt);
  distrusts_precedents_ = true;
}

int64_t MemoryProfile::live_bytes_of(const Tape& tape) const {
  if (!precedent_) return live_bytes();
  return tape.own_bytes() + precedent_->margin_bytes +
         (precedent_->trace ? assumed_baseline_bytes_ : tape.program_value_bytes());
}

// Measuring.

void MemoryProfile::end_programs_turn(int64_t own_bytes) {
  if (precedent_) highest_bytes_ = precedent_->trace ? assumed_baseline_bytes_ : 0;
  if (!meter_ || precedent_) return;
  const int64_t peak = meter_->take_peak_bytes();
  peak_bytes_ = std::max(peak_bytes_, peak);
  highest_bytes_ = std::max(highest_bytes_, peak - own_bytes - freed_by_node_bytes_ + reserve_bytes_);
}

void MemoryProfile::end_tapes_turn() {
  if (meter_ && !precedent_) peak_bytes_ = std::max(peak_bytes_, meter_->take_peak_bytes());
}

void MemoryProfile::close_last_operator(Tape& tape) {
  const int64_t bytes = take_baseline_bytes();
  freed_by_node_bytes_ = 0;
  if (last_op_ == plan::kNone) return;
  if (in_backward_) {
    entries_[last_op_].backward_bytes = std::max(entries_[last_op_].backward_bytes, bytes);
  } else if (plan::Baseline baseline = tape.trace().ops[last_op_].baseline; bytes > baseline.forward_bytes) {
    baseline.forward_bytes = bytes;
    tape.set_baseline(last_op_, baseline);
  }
}

void MemoryProfile::after_forward(const Tape& tape, plan::OpId op, const Call* call, c10::ArrayRef<c10::IValue> results,
                                  const GraphMark* probes_from) {
  for_each_tensor(results, [&](const at::Tensor& result) {
    if (!result.requires_grad() || !is_plain(result)) return;
    const GraphNode* const node = node_of(result);
    estimator_.add(op, call->rule, result, probes_from != nullptr && node != nullptr && probes_from->is_new(*node));
  });
  // Operators that the tape adds by itself belong to the checkpoint that they are in.
  const int64_t untracked_bytes = tape.baseline_bytes() - tape.program_value_bytes();
  entries_.resize(op, {untracked_bytes, entries_.empty() ? -1 : entries_.back().recomputed_bytes});
  entries_.push_back({.untracked_bytes = untracked_bytes, .has_saved = call != nullptr && call->has_saved});
  if (call != nullptr && !call->has_saved && tape.device().is_cpu()) {  // Python's numbers live only for the call
    for_each_tensor(call->arguments, [&](const at::Tensor& input) {
      if (is_wrapped_number(input)) entries_.back().untracked_bytes -= bytes_of(input);
    });
  }
  if (call != nullptr && call->rule.casts && autocast_caches_cast_of(call->arguments[0].toTensor())) {
    std::ranges::copy(tape.trace().ops[op].outputs, std::back_inserter(cached_casts_));
  }
  tile_roles_.resize(op);
  tile_roles_.push_back(call != nullptr ? tile_role_of(*call, results) : TileRole::kNone);
  last_op_ = op;
  in_backward_ = false;
}

void MemoryProfile::probe_latest(Tape& tape) {
  const int64_t budget_bytes = tape.goal().budget_bytes;
  if (peak_bytes_ > budget_bytes) return;  // the step will be refused, and probed then
  const auto share_of_room = [&](int64_t taken_bytes) {
    return plan::share_of(budget_bytes - taken_bytes, kProbedShareOfRoom);
  };
  const int64_t least_bytes =
      std::min(share_of_room(tape.baseline_bytes()),
               std::max(share_of_room(live_bytes()), plan::share_of(budget_bytes, kProbedShareOfFullBudget)));
  estimator_.probe_latest(tape.trace(), least_bytes, tape.device(),
                          [&](int64_t bytes) { return tape.make_room(bytes, /*is_for_probe=*/true); });
}

bool MemoryProfile::probe_all(Tape& tape, int64_t most_bytes) {
  return estimator_.probe_all(tape.trace(), plan::share_of(peak_bytes_, kProbedShareOfPeak), tape.device(),
                              [&](int64_t bytes) { return bytes <= most_bytes - live_bytes(); });
}

bool MemoryProfile::probe_stopped(const Tape& tape) {
  return estimator_.probe_stopped(tape.trace(), tape.device(),
                                  [&](int64_t bytes) { return bytes <= tape.goal().budget_bytes - live_bytes(); });
}

void MemoryProfile::add_to_checkpoint(int64_t bytes) {
  if (entries_.size() < 2 || entries_.end()[-2].recomputed_bytes < 0) return;  // these hooks are no checkpoint's
  entries_.back().recomputed_bytes = entries_.end()[-2].recomputed_bytes + bytes;
}

void MemoryProfile::before_backward(const Tape& tape, plan::OpId op) {
  // The first baseline shows how much older memory has been freed, so it may be negative. `assume_backward` checks it.
  const int64_t bytes = tape.baseline_bytes();
  entries_[op].waiting_bytes = !in_backward_ && bytes < 0 ? bytes : std::max(entries_[op].waiting_bytes, bytes);
  last_op_ = op;
  in_backward_ = true;
  is_after_node_ = false;
}

void MemoryProfile::after_node(Tape& tape) {
  if (!in_backward_ || last_op_ <= 0 || entries_[last_op_ - 1].has_saved || std::exchange(is_after_node_, true)) return;
  close_last_operator(tape);
  --last_op_;
}

void MemoryProfile::after_backward() {
  last_op_ = plan::kNone;
  if (meter_ && precedent_) peak_bytes_ = std::max(peak_bytes_, meter_->take_peak_bytes());
}

std::vector<plan::ValueId> MemoryProfile::values_about_to_leave(const Tape& tape) const {
  std::vector<plan::ValueId> values = cached_casts_;
  const Interpreter* const python = Interpreter::installed();
  bool has_kept_loss = false;  // one number stays, or else their sum takes its place
  for (const at::Tensor& result : python != nullptr ? python->results_to_be_dropped() : std::vector<at::Tensor>()) {
    if (!is_plain(result) || (result.dim() == 0 && !std::exchange(has_kept_loss, true))) continue;
    if (const plan::ValueId value = tape.value_of(result.storage()); value != plan::kNone) values.push_back(value);
  }
  return values;
}

plan::Backwards MemoryProfile::expected_backwards(const BackwardEstimator::Estimate& estimate, Outlook outlook) const {
  const bool is_retained = is_in_backward() && backward_keeps_graph();
  const bool is_one_for_each_loss =
      is_in_backward() ? is_retained && outlook != Outlook::kStartedLeast : expects_backward_for_each_loss_;
  if (estimate.loss_count < 2 || !(is_one_for_each_loss || outlook == Outlook::kSafe))
    return {.last_retains_graph = is_retained};
  plan::Backwards backwards{
      .repeat = true, .last_retains_graph = estimate.loss_count > 2, .left_behind = estimate.is_of_first_loss_alone};
  for (const BackwardEstimator::Bytes& bytes : estimate.by_op) backwards.later_bytes.push_back(bytes.unmade);
  return backwards;
}

MemoryProfile::Unknowns MemoryProfile::estimate_backward(Tape& tape, Outlook outlook) const {
  const auto op_count = static_cast<plan::OpId>(tape.trace().ops.size());
  Caution caution = outlook == Outlook::kStarted ? Caution::kUsual : Caution::kNone;
  if (outlook == Outlook::kSafe) caution = Caution::kHigh;
  BackwardEstimator::LeafFilter is_input;
  if (const Interpreter* const python = Interpreter::installed();
      python != nullptr && outlook == Outlook::kInputsAlone) {
    is_input = [&, python](const at::Tensor& leaf) {
      return is_plain(leaf) && !tape.knows_history_of(leaf.storage()) && !python->is_parameter(leaf);
    };
  }
  BackwardEstimator::Estimate estimate = estimator_.estimate(tape.trace(), caution, is_input);
  std::vector<BackwardEstimator::Bytes>& gradients = estimate.by_op;
  int64_t program_bytes = tape.program_value_bytes();
  const int64_t untracked_bytes = tape.baseline_bytes() - program_bytes;
  for (const plan::ValueId value : tape.trace().leaving) program_bytes -= tape.trace().values[value].bytes;

  tape.set_backwards(expected_backwards(estimate, outlook));
  const bool may_retain_graph = tape.trace().backwards.retain_graph();

  std::vector<int64_t> leaving_bytes(op_count);
  for (const SavedRecord& save : tape.saved_records()) {
    if (!save.is_waiting) continue;
    gradients[save.by].peak += tape.stand_in_bytes(save);
    if (save.form == SavedRecord::Form::kBits && !may_retain_graph && save.value != plan::kNone) {
      gradients[save.by].peak -= tape.trace().values[save.value].bytes;  // they are freed once they are unpacked
    }
    if (!save.backward_overwrites_it) continue;
    // The loss writes its gradient over logits that nobody else holds.
    const plan::Value& logits = tape.trace().values[save.origin];
    const bool is_leaving =
        logits.released == plan::kNever && (outlook == Outlook::kLeast || outlook == Outlook::kInputsAlone);
    if (is_leaving) {
      leaving_bytes[save.by] += logits.bytes;
      gradients[save.by].after -= logits.bytes;
    }
    if (is_leaving || logits.released != plan::kNever) {
      gradients[save.by].peak = std::max(gradients[save.by].peak - logits.bytes, gradients[save.by].waiting);
    }
  }
  for (const plan::Value& value : tape.trace().values) {
    if (may_retain_graph || value.saved_by.empty() || value.released == plan::kNever) continue;
    gradients[std::ranges::min(value.saved_by)].after -= value.bytes;  // the planner counts it for the whole operator
  }
  for (BackwardEstimator::Bytes& bytes : gradients) bytes.peak = std::max(bytes.peak, bytes.after);
  // Unless forward ended on a loss, one is still to come, with temporaries of the output's size.
  if (outlook == Outlook::kSafe) gradients.back().peak += kResultsInLoss * estimator_.open_result_bytes();

  for (plan::OpId op = op_count - 1; op >= 0; --op) {
    // What is saved out of the tape's sight, as under other hooks, is freed as backward passes it.
    const Entry entry = static_cast<size_t>(op) < entries_.size() ? entries_[op] : Entry{untracked_bytes};
    const int64_t untracked =
        std::min(entry.untracked_bytes, untracked_bytes) + std::max<int64_t>(entry.recomputed_bytes, 0);
    tape.set_baseline(op,
                      {tape.trace().ops[op].baseline.forward_bytes, untracked + program_bytes + gradients[op].waiting,
                       untracked + program_bytes + gradients[op].peak + reserve_bytes_});
    program_bytes -= leaving_bytes[op];
  }
  Unknowns unknowns{.loss_count = estimate.loss_count};
  if (const int64_t result_bytes = estimator_.open_result_bytes(); result_bytes > 0) {
    unknowns.waiting_gradient_bytes = estimate.accumulated_bytes;
    unknowns.more_results_bytes = kResultsInMoreCalls * result_bytes;
  }
  return unknowns;
}

void MemoryProfile::copy_backward(Tape& tape, const plan::Trace& measured) {
  tape.set_backwards(measured.backwards);
  for (plan::OpId op = 0; op < static_cast<plan::OpId>(tape.trace().ops.size()); ++op) {
    plan::Baseline baseline = measured.ops[op].baseline;
    baseline.forward_bytes = tape.trace().ops[op].baseline.forward_bytes;
    tape.set_baseline(op, baseline);
  }
}

std::vector<plan::Baseline> MemoryProfile::measured(const Tape& tape) const {
  std::vector<plan::Baseline> baselines(tape.trace().ops.size());
  for (size_t op = 0; op < baselines.size(); ++op) {
    const Entry entry = op < entries_.size() ? entries_[op] : Entry{};
    baselines[op] = {tape.trace().ops[op].baseline.forward_bytes, entry.waiting_bytes, entry.backward_bytes};
  }
  return baselines;
}

std::vector<plan::Baseline> MemoryProfile::repeatable(const Tape& tape) const {
  std::vector<plan::Baseline> baselines = measured(tape);
  int64_t freed_bytes = 0;
  for (size_t op = 0; op < baselines.size(); ++op) {
    if (op < entries_.size()) freed_bytes = std::max(freed_bytes, -entries_[op].untracked_bytes);
    baselines[op].forward_bytes += freed_bytes;
  }
  return baselines;
}

}  // namespace slimgrad::detail
