#include "budget/memory_profile.h"

#include "torch/stack.h"

namespace slimgrad::detail {

void MemoryProfile::end_programs_turn(int64_t own_bytes) {
  if (!meter_) return;
  const int64_t peak = meter_->take_peak_bytes();
  peak_bytes_ = std::max(peak_bytes_, peak);
  highest_bytes_ = std::max(highest_bytes_, peak - own_bytes);
}

void MemoryProfile::end_tapes_turn() {
  if (meter_) peak_bytes_ = std::max(peak_bytes_, meter_->take_peak_bytes());
}

void MemoryProfile::close_last_operator(Tape& tape) {
  const int64_t bytes = take_baseline_bytes();
  if (last_op_ == plan::kNone) return;
  if (in_backward_) {
    entries_[last_op_].backward_bytes = std::max(entries_[last_op_].backward_bytes, bytes);
  } else if (plan::Baseline baseline = tape.trace().ops[last_op_].baseline; bytes > baseline.forward_bytes) {
    baseline.forward_bytes = bytes;
    tape.set_baseline(last_op_, baseline);
  }
}

void MemoryProfile::after_forward(const Tape& tape, plan::OpId op, c10::ArrayRef<c10::IValue> results) {
  for_each_tensor(results, [&](const at::Tensor& result) {
    if (result.requires_grad() && is_plain(result)) estimator_.add(op, result);
  });
  // Operators that the tape adds by itself belong to the checkpoint that they are in.
  const int64_t untracked_bytes = tape.baseline_bytes() - tape.program_value_bytes();
  entries_.resize(op, {untracked_bytes, entries_.empty() ? -1 : entries_.back().recomputed_bytes});
  entries_.push_back({untracked_bytes});
  last_op_ = op;
  in_backward_ = false;
}

void MemoryProfile::add_to_checkpoint(int64_t bytes) {
  if (entries_.size() < 2 || entries_.end()[-2].recomputed_bytes < 0) return;  // these hooks are no checkpoint's
  entries_.back().recomputed_bytes = entries_.end()[-2].recomputed_bytes + bytes;
}

void MemoryProfile::before_backward(const Tape& tape, plan::OpId op) {
  last_op_ = op;
  in_backward_ = true;
  entries_[op].waiting_bytes = std::max(entries_[op].waiting_bytes, tape.baseline_bytes());
}

void MemoryProfile::estimate_backward(Tape& tape, Outlook outlook) const {
  const auto op_count = static_cast<plan::OpId>(tape.trace().ops.size());
  Caution caution = outlook == Outlook::kStarted ? Caution::kUsual : Caution::kNone;
  if (outlook == Outlook::kSafe) caution = Caution::kHigh;
  std::vector<BackwardEstimator::Bytes> gradients = estimator_.estimate(tape.trace(), caution);
  int64_t program_bytes = tape.program_value_bytes();
  const int64_t untracked_bytes = tape.baseline_bytes() - program_bytes;

  std::vector<int64_t> leaving_bytes(op_count);
  for (const SavedRecord& save : tape.saved_records()) {
    if (!save.is_waiting) continue;
    if (save.form == SavedRecord::Form::kDropped) gradients[save.by].peak += save.view.span_bytes();
    if (save.form == SavedRecord::Form::kBits) gradients[save.by].peak += save.plain_bytes;
    if (!save.backward_overwrites_it) continue;
    // The loss writes its gradient over logits that nobody else holds.
    const plan::Value& logits = tape.trace().values[save.origin];
    const bool is_leaving = logits.released == plan::kNever && outlook == Outlook::kLeast;
    if (is_leaving) leaving_bytes[save.by] += logits.bytes;
    if (is_leaving || logits.released != plan::kNever) {
      gradients[save.by].peak = std::max(gradients[save.by].peak - logits.bytes, gradients[save.by].waiting);
    }
  }
  // Unless forward ended on a loss, one is still to come, with temporaries of the output's size.
  if (outlook == Outlook::kSafe) gradients.back().peak += 2 * estimator_.last_result_bytes();

  for (plan::OpId op = op_count - 1; op >= 0; --op) {
    // What is saved out of the tape's sight, as under other hooks, is freed as backward passes it.
    const Entry entry = static_cast<size_t>(op) < entries_.size() ? entries_[op] : Entry{untracked_bytes};
    const int64_t untracked =
        std::min(entry.untracked_bytes, untracked_bytes) + std::max<int64_t>(entry.recomputed_bytes, 0);
    if (outlook == Outlook::kSafe)
      gradients[op].peak += std::max<int64_t>(gradients[op].peak - gradients[op].waiting, 0) / 4;
    tape.set_baseline(op,
                      {tape.trace().ops[op].baseline.forward_bytes, untracked + program_bytes + gradients[op].waiting,
                       untracked + program_bytes + gradients[op].peak});
    program_bytes -= leaving_bytes[op];
  }
}

void MemoryProfile::copy_backward(Tape& tape, const plan::Trace& measured) {
  for (plan::OpId op = 0; op < static_cast<plan::OpId>(tape.trace().ops.size()); ++op) {
    plan::Baseline baseline = measured.ops[op].baseline;
    baseline.forward_bytes = tape.trace().ops[op].baseline.forward_bytes;
    tape.set_baseline(op, baseline);
  }
}

plan::Trace MemoryProfile::measured(const Tape& tape) const {
  plan::Trace trace = tape.trace();
  for (size_t op = 0; op < trace.ops.size(); ++op) {
    const Entry entry = op < entries_.size() ? entries_[op] : Entry{};
    trace.ops[op].baseline.waiting_bytes = entry.waiting_bytes;
    trace.ops[op].baseline.backward_bytes = entry.backward_bytes;
  }
  return trace;
}

}  // namespace slimgrad::detail
