// A step's forward: recording its operators, and judging its budget at the end.
#include "budget/budget_check.h"
#include "scope/packed_tensor.h"
#include "scope/state.h"
#include "scope/step_lock.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

int64_t largest_bytes(c10::ArrayRef<c10::IValue> values) {
  int64_t bytes = 0;
  for_each_tensor(values,
                  [&](const at::Tensor& tensor) { bytes = std::max(bytes, is_plain(tensor) ? bytes_of(tensor) : 0); });
  return bytes;
}

}  // namespace

void Step::record(const OperatorCall& call, const OperatorInfo& info) {
  const bool has_no_effects =
      info.work && info.work != Work::kRandom && !info.in_place && info.written_by(call.arguments()).empty();
  if (device_.is_cpu() || !has_no_effects) return record_once(call, info);
  for (const torch::jit::Stack before = call.stack;;) {
    try {
      return record_once(call, info);
    } catch (const c10::OutOfMemoryError&) {
      call.stack = before;
      if (!back_off()) throw;
    }
  }
}

void Step::record_once(const OperatorCall& call, const OperatorInfo& info) {
  bool needs_gradient = false;
  size_t gradient_flags = 0;
  for_each_tensor(call.arguments(), [&](const at::Tensor& input) {
    if (!input.requires_grad()) return;
    needs_gradient = true;
    const at::TensorBase& base = input.is_view() ? input._base() : input;
    gradient_flags = 2 * gradient_flags + (base.is_leaf() && at::Tensor(base).grad().defined() ? 1 : 0);
  });
  const ModulePath place = current_module_path();

  Tape::Call pending = [&] {
    const Lock turn(*this);
    baselines_.file(*tape_);
    tape_->collect(/*thorough=*/false, /*may_allocate=*/true);
    note_new_operators(place, 0);
    return tape_->prepare(call.op, info, call.arguments());
  }();

  SaveCollector collector;
  try {
    std::optional<SavedTensorHookGuard> hooked;
    if (needs_gradient) hooked.emplace(SaveCollector::hook());
    std::optional<TrustedAccessGuard> trusted;
    if (info.work) trusted.emplace(as_listener_);
    std::optional<PrivateDraw> draw;
    if (info.work == Work::kRandom && !needs_gradient) {
      draw.emplace(torch::jit::peek(call.stack, *info.generator, pending.arguments.size()), device_);
      pending.arguments[*info.generator] = draw->start();
      pending.has_private_generator = true;
    }
    call.proceed_unseen();
  } catch (...) {
    std::ranges::for_each(collector.saved, &PackedTensor::abandon);
    const Lock turn(*this);
    tape_->abandon(pending);
    throw;
  }
  commit(pending, call.results(), collector.saved, place, gradient_flags);
}

void Step::commit(Tape::Call& pending, c10::ArrayRef<c10::IValue> results,
                  c10::ArrayRef<std::shared_ptr<PackedTensor>> saved, const ModulePath& place, size_t gradient_flags) {
  const Lock turn(*this);
  const int64_t peak_bytes = baselines_.take();
  const int64_t after_bytes = tape_->values().baseline_bytes();
  const int64_t unit_bytes = largest_bytes(results);
  // Backward's baselines are only a guess until forward ends.
  const plan::Op measured{.workspace_bytes = std::max<int64_t>(peak_bytes - after_bytes, 0),
                          .baseline = {peak_bytes, unit_bytes, peak_bytes + unit_bytes}};
  c10::SmallVector<Tape::Saved*, 4> entries;
  for (const auto& tensor : saved) entries.push_back(&tensor->entry);
  plan::OpId op = plan::kNone;
  try {
    op = tape_->commit(pending, results, entries, measured);
  } catch (...) {  // out of memory for a copy, before anything was saved
    std::ranges::for_each(saved, &PackedTensor::abandon);
    tape_->abandon(pending);
    throw;
  }
  for (const auto& tensor : saved) {
    const at::Tensor& original = tensor->entry.tensor;
    bool is_result = false;
    for_each_tensor(results, [&](const at::Tensor& result) { is_result = is_result || result.is_same(original); });
    for (const size_t written : pending.info.written) {
      is_result = is_result || is_argument(original, pending.arguments[written]);
    }
    const int64_t bytes = tensor->bind(shared_from_this(), tape_->saves().all()[tensor->entry.id],
                                       !is_result && is_argument(original, pending.arguments));
    saved_bytes_ += bytes;
    waiting_bytes_ += bytes;
  }
  baselines_.after_forward(*tape_, op, results);
  note_new_operators(place, gradient_flags);
  forward_is_open_ = true;
  backward_is_prepared_ = false;
  waiting_bytes_when_swept_ = std::numeric_limits<int64_t>::max();
}

void Step::note_new_operators(const ModulePath& place, size_t gradient_flags) {
  const plan::Trace& trace = tape_->trace();
  if (signatures_.size() == trace.ops.size()) return;
  while (signatures_.size() < trace.ops.size()) {
    const auto id = static_cast<plan::OpId>(signatures_.size());
    const Signature before = signatures_.empty() ? Signature() : signatures_.back();
    signatures_.push_back(before.with(trace, id, tape_->values().name_of(id), gradient_flags));
    places_.push_back(place);
  }
  op_count_ = std::ssize(trace.ops);
  // Until something is saved there is nothing to decide, and the sizes so far may not tell steps apart.
  if (!has_saved() || finished_ || !match_.advance(signatures_, tape_->goal())) return;
  CachedTrace* const lesson = match_.lesson();
  tape_->scheduler().follow(lesson != nullptr ? lesson->plan_for(tape_->goal()) : nullptr, match_.is_exact());
}

bool Step::has_measured_twin() const {
  return match_.is_exact() && match_.lesson()->signatures.size() == signatures_.size();
}

void Step::judge() {
  forward_is_open_ = false;
  reported_peak_bytes_ = baselines_.peak_bytes();
  if (tape_->goal().budget_bytes == 0 || has_backed_off_) return;
  // A step that has been through backward isn't refused later, whatever its backward took: training would stop.
  if (match_.is_exact()) return;
  // Forward may go on after a backward, as for a gradient penalty, and then needs more than it seemed to at first.
  auto refusal =
      check_budget(*tape_, baselines_, places_, /*forward_counts=*/!backward_has_run_ || refusal_, *scopes_.front());
  if (refusal && (!refusal_ || refusal->needed_bytes > refusal_->needed_bytes)) refusal_ = std::move(refusal);
}

void Step::pause() {
  baselines_.after_forward(*tape_, tape_->add_pause(), {});
  note_new_operators(nullptr, 0);
}

std::optional<BudgetError> Step::end_forward() {
  const Lock turn(*this);
  if (forward_is_open_ && !finished_) {
    baselines_.file(*tape_);
    tape_->collect(/*thorough=*/true, /*may_allocate=*/is_on_its_stream());
    tape_->offloads().shed(tape_->offloads().transit_bytes());  // nobody will look for finished copies for a while
    pause();
    judge();
  }
  if (refusal_) finish_in_turn();
  return std::exchange(refusal_, std::nullopt);
}

void Step::keep(const at::Tensor& tensor) {
  const Lock turn(*this);
  tape_->keep(tensor.storage());
}

void Step::end_block() {
  const Lock turn(*this);
  tape_->end_block();
}

bool Step::knows_history_of(const at::Tensor& tensor) {
  const Lock turn(*this);
  return tape_->buffers().find(storage_of(tensor)) != plan::kNone;
}

}  // namespace slimgrad::detail
