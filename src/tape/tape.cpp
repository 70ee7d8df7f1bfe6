#include "tape/tape.h"

#include <algorithm>

#include "plan/liveness.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

// A replay that is pending anyway seems to bring back a batch norm's statistics for free, but without them it can't
// take its shortcut. So they are kept, if they are this small beside its result.
constexpr double kMostShareKeptForShortcut = 1.0 / 512;

}  // namespace

Tape::Tape(Options options)
    : device_(options.device),
      goal_(options.goal),
      verify_(options.verify),
      listener_(options.listener),
      values_(device_, scheduler_, std::move(options.live_bytes)),
      scheduler_(values_, goal_),
      storages_(values_, listener_),
      inputs_(values_, scheduler_, device_, listener_),
      saved_(values_, scheduler_, inputs_, device_),
      recipes_(values_, scheduler_.trace(), storages_, inputs_, device_) {
  values_.offloads().set_backend(std::move(options.offload));
}

Tape::~Tape() {
  end_loans();
}

void Tape::set_goal(const plan::Goal& goal, std::shared_ptr<OffloadBackend> offload) {
  if (goal.offload != goal_.offload) values_.offloads().set_backend(std::move(offload));
  goal_ = goal;
  scheduler_.set_goal(goal);
}

void Tape::aim_lower(int64_t bytes) {
  plan::Goal lower = goal_;
  lower.budget_bytes = bytes;
  scheduler_.set_goal(lower);
}

std::string_view Tape::not_replayable_reason(plan::OpId op) const {
  return values_.describe(op).not_replayable_reason;
}

// The planner takes a saved value to be held until its operator's backward ends, even if that backward has taken it.
int64_t Tape::own_bytes() const {
  int64_t bytes = values_.own_bytes();
  for (const Lent& lent : lent_) bytes += values_[lent.value].held ? 0 : trace().values[lent.value].bytes;
  return bytes;
}

// Writes.

plan::ValueId Tape::value_in(const c10::Storage& storage) const {
  if (const plan::ValueId value = storages_.find(storage_of(storage)); value != plan::kNone) return value;
  const auto lent = std::ranges::find_if(
      lent_, [&](const Lent& loan) { return storage_of(values_[loan.value].held) == storage_of(storage); });
  return lent == lent_.end() ? plan::kNone : lent->value;
}

bool Tape::needs_contents_of(const c10::Storage& storage) const {
  plan::ValueId value = value_in(storage);
  if (value == plan::kNone) value = inputs_.source_in(storage_of(storage));
  return value != plan::kNone && scheduler_.is_relied_on(value);
}

// The storage stops holding `value`. Replays that still need the value get a copy. Returns the saved tensors that were
// views of it, which the caller attaches to whatever the storage holds next.
c10::SmallVector<SavedId, 2> Tape::end_value(plan::ValueId value, const c10::Storage& storage, c10::Storage snapshot) {
  auto detached = saved_.detach(value);
  ValueTable::Slot& slot = values_[value];
  if (!scheduler_.is_relied_on(value)) {
    slot.was_evicted = slot.was_evicted || slot.saves > 0;
    slot.held = {};
    scheduler_.discard(value);
    return detached;
  }
  if (slot.held.is_alias_of(storage)) {
    if (!snapshot) snapshot = copy_storage(storage, 0, bytes_of(storage));
    slot.held = std::move(snapshot);
  }
  scheduler_.on_program_release(value);
  return detached;
}

void Tape::before_write(const c10::Storage& storage, c10::Storage snapshot) {
  const plan::ValueId value = value_in(storage);
  if (value == plan::kNone) return inputs_.before_write(storage_of(storage), std::move(snapshot));
  const auto detached = end_value(value, storage, std::move(snapshot));
  storages_.remove(storage_of(storage));
  saved_.attach(detached, plan::kNone, storage);
}

void Tape::before_late_write(const c10::Storage& storage, int64_t room_bytes, bool only_if_seen) {
  const plan::ValueId source = inputs_.source_in(storage_of(storage));
  if (source == plan::kNone || !scheduler_.is_relied_on(source)) return before_write(storage);
  if (bytes_of(storage) > room_bytes) {
    inputs_.give_up_old_contents(only_if_seen);
    if (!only_if_seen && !values_[source].borrowed->was_freed) return inputs_.forgo_old_contents(storage_of(storage));
  }
  inputs_.keep_old_contents(storage_of(storage));
}

void Tape::keep(const c10::Storage& storage) {
  kept_.emplace(storage_of(storage), storage.getWeakStorageImpl());
  if (knows_history_of(storage)) before_write(storage);
}

void Tape::forget_unsaved() {
  for (const c10::Storage& storage : storages_.alive()) {
    const plan::ValueId value = storages_.find(storage_of(storage));
    if (values_[value].saves == 0 && !scheduler_.is_relied_on(value)) before_write(storage);
  }
  scheduler_.forget_discarded();
  scheduler_.evict_unsaved();
}

bool Tape::is_search_due() {
  constexpr size_t kStoragesPerOperator = 32;
  constexpr size_t kFewStorages = 256;
  const size_t operators = trace().ops.size() - operators_at_last_search_;
  if (storages_.count() > kFewStorages + kStoragesPerOperator * operators && operators > 1) return false;
  operators_at_last_search_ = trace().ops.size();
  return true;
}

void Tape::collect_released(bool thorough, bool may_allocate) {
  if (may_allocate) inputs_.stop_reading_unsaved(/*may_allocate=*/true);
  if (inputs_.notice_freed_memory()) end_block();
  values_.offloads().poll();
  storages_.collect(thorough, [&](plan::ValueId value) {
    if (saved_.can_pack_signs(value)) {
      if (!may_allocate) return false;
      saved_.pack_signs(value);
    }
    scheduler_.on_program_release(value);
    return true;
  });
}

// What the storage holds becomes a value that can't be replayed, so later replays stop there.
void Tape::cut_history(const c10::Storage& storage, std::string_view reason) {
  const plan::ValueId value = storages_.find(storage_of(storage));
  const plan::OpId producer = trace().values[value].producer;
  const auto saves = end_value(value, storage, {});
  const plan::OpId id = values_.add_operator(
      scheduler_, {.seconds = trace().ops[producer].seconds, .baseline = {.forward_bytes = baseline_bytes()}},
      {name_of(producer), {}, reason}, storage, has_goal());
  storages_.set(storage, trace().ops[id].outputs[0]);
  saved_.attach(saves, trace().ops[id].outputs[0], storage);
}

// See Note [Sharded blocks].
void Tape::cut_sharded_block() {
  collect_released(/*thorough=*/true, /*may_allocate=*/true);
  block_has_ended_ = false;
  for (const c10::Storage& storage : storages_.alive()) {
    if (values_[storages_.find(storage_of(storage))].depends_on_borrowed) {
      cut_history(storage, "it leaves a block whose weights are sharded");
    }
  }
}

// A storage that is used before it is complete, such as a cache with room to spare, is kept as it is.
void Tape::cut_partial_fills(const OpRule& rule, Arguments arguments) {
  for (size_t i = rule.is_in_place && rule.overwrites_all(arguments) ? 1 : 0; i < arguments.size(); ++i) {
    if (i < rule.uses.size() && rule.uses[i] == ArgumentUse::kShapeOnly) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (partial_fills_.take(storages_.find(storage_of(tensor))))
        cut_history(tensor.storage(), "part of it is uninitialised");
    });
  }
}

// Forward.

Call Tape::prepare(const OpRule& rule, const c10::OperatorHandle* op, Arguments arguments) {
  if (block_has_ended_) cut_sharded_block();
  if (!partial_fills_.empty()) cut_partial_fills(rule, arguments);
  Call call{rule, op};
  call.arguments.append(arguments.begin(), arguments.end());
  if (rule.is_in_place && knows_history_of(arguments[0].toTensor().storage())) {
    const c10::Storage& target = arguments[0].toTensor().storage();
    const plan::ValueId value = storages_.find(storage_of(target));
    call.detached_saves = end_value(value, target, {});
    call.overwritten = value;
    return call;
  }
  if (rule.changes_only_shape) return call;
  for (const size_t index : rule.written_by(arguments)) {
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) { before_write(tensor.storage()); });
  }
  return call;
}

void Tape::abandon(Call& call) {
  if (call.overwritten == plan::kNone) return;
  const c10::Storage& target = call.arguments[0].toTensor().storage();
  storages_.remove(storage_of(target));
  saved_.attach(std::exchange(call.detached_saves, {}), plan::kNone, target);
  call.overwritten = plan::kNone;
}

plan::OpId Tape::add_gap_op() {
  return values_.add_operator(scheduler_, {.baseline = {.forward_bytes = baseline_bytes()}}, {"code outside the scope"},
                              {}, /*hold=*/false);
}

// Where backward needs what an in-place operator overwrites (SiLU, ReLU6), autograd saves a clone that it makes out of
// our sight. That clone becomes a value.
void Tape::adopt_clone(Call& call, c10::ArrayRef<Saved*> saved, const plan::Baseline& baseline) {
  const at::Tensor& target = call.arguments[0].toTensor();
  const auto is_clone = [&](const Saved* entry) {
    const at::Tensor& tensor = entry->tensor;
    return is_plain(tensor) && !is_argument(tensor, call.arguments) && !tensor.is_alias_of(target) &&
           tensor.sizes() == target.sizes() && tensor.dtype() == target.dtype() && tensor.numel() > 0 &&
           covers_storage(tensor) && can_watch_writes(*storage_of(tensor));
  };
  const auto found = std::ranges::find_if(saved, is_clone);
  const plan::ValueId original = call.overwritten;
  if (found == saved.end() || values_[original].is_uninitialised) return;
  const at::Tensor& clone = (*found)->tensor;

  plan::Op op{.inputs = {original}, .replayable = true, .baseline = baseline};
  ValueTable::Operator how{name_of(trace().values[original].producer)};
  // A clone of the whole storage needs no replay of its own: the operator is recorded as working on it.
  const bool is_whole = covers_storage(target) && View(clone) == View(target);
  if (is_whole) {
    op.overwrites = original;
    how.recipe = [original](ValueLookup lookup) { return Storages{lookup(original)}; };
  } else {
    op.seconds = traffic_cost(2 * bytes_of(clone), device_).seconds;
    how.recipe = [original, from = View(target), to = View(clone), device = device_](ValueLookup lookup) {
      const OwnOperatorsGuard own;
      return Storages{to.stand_in(device).copy_(from.of(lookup(original))).storage()};
    };
  }
  // The scheduler forgets a discarded value at the next operator. The clone is that operator, and has `original` as an
  // input, which keeps it replayable for the in-place operator too.
  const plan::OpId id = values_.add_operator(scheduler_, std::move(op), std::move(how), clone.storage(), has_goal());
  const plan::ValueId value = trace().ops[id].outputs[0];
  storages_.set(clone.storage(), value);
  if (is_whole) storages_.set(target.storage(), call.overwritten = value);
}

void Tape::describe_outputs(const Call& call, const NewValues& outputs, plan::OpId op) {
  const bool is_replayable = trace().ops[op].replayable;
  const bool is_allocation = call.rule.work == Work::kAllocation;
  for (size_t i = 0; i < outputs.storages.size(); ++i) {
    const plan::ValueId value = trace().ops[op].outputs[i];
    const RecordedCall::Output& output = outputs.records[i];
    storages_.set(outputs.storages[i], value);
    ValueTable::Slot& slot = values_[value];
    slot.is_uninitialised = is_allocation;
    if (i == 0 && call.overwritten != plan::kNone) {
      const ValueTable::Slot& before = values_[call.overwritten];
      if (!before.is_uninitialised) {
        slot.defined_bytes = before.defined_bytes;
      } else if (is_replayable && !partial_fills_.add(call.overwritten, value, call.arguments[0].toTensor())) {
        slot.is_uninitialised = true;
        slot.defined_bytes = 0;
      }
      if (before.elements) slot.elements = std::make_unique<View>(*before.elements);
    } else if (is_allocation || call.rule.leaves_undefined(output.position)) {
      slot.defined_bytes = 0;
    } else if (has_gaps(output.view)) {
      slot.elements = std::make_unique<View>(output.view);
    } else {
      slot.defined_bytes = output.view.span_bytes();
    }
    if (i > 0 && call.rule.shortcut != nullptr && device_.is_cpu() &&
        output.bytes <= plan::share_of(outputs.records[0].bytes, kMostShareKeptForShortcut)) {
      scheduler_.pin(value);
    }
    // Outputs with uninitialised bytes can't be hashed, so the first output is hashed now and checked in their place.
    if (is_replayable && (verify_ || slot.elements || (i == 0 && call.rule.undefined_results != 0))) {
      values_.take_checksum(value, outputs.storages[i], /*is_final=*/false);
    }
  }
}

SavedId Tape::save(const Call& call, const at::Tensor& tensor, plan::OpId by, const at::Tensor& result) {
  if (!is_plain(tensor) || tensor.device() != device_) return saved_.add({.by = by}, {});

  const OpRule& rule = call.rule;
  SavedRecord record{.by = by, .view = View(tensor), .is_for_opaque_code = !rule.is_builtin};
  record.need = kept_.count(storage_of(tensor)) > 0 ? Need::kValues : rule.need_of(call.arguments, tensor);
  record.origin = storages_.find(storage_of(tensor));
  const bool is_activation = record.origin != plan::kNone || !base_of(tensor).is_leaf();
  if (is_activation) record.plain_bytes = bytes_of(tensor.storage());
  // What an earlier operator has saved is there until its backward, and a stand-in would come on top of it.
  if (record.need == Need::kShape && saved_.needs_values_of(record.origin)) record.need = Need::kValues;
  if (is_activation && record.need == Need::kShape) {
    record.form = SavedRecord::Form::kDropped;
  } else if (record.origin != plan::kNone) {
    record.form = SavedRecord::Form::kValue;
    record.value = record.origin;
    if (is_argument(tensor, call.arguments) && !tensor.is_same(result)) {
      record.input = WeakTensor(tensor.getIntrusivePtr());
    }
    record.backward_overwrites_it = rule.backward_overwrites_input && tensor.is_same(call.arguments[0].toTensor());
    if (values_[record.value].is_uninitialised) scheduler_.pin(record.value);
  }
  if (rule.compacts != Compacts::kNothing && tensor.scalar_type() != at::kLong) {
    record.is_compact = true;
    record.plain_bytes =
        rule.compacts == Compacts::kMask ? bytes_of(result) : result.numel() * int64_t{sizeof(int64_t)};
  }
  return saved_.add(std::move(record), tensor.storage());
}

plan::OpId Tape::commit(Call& call, Arguments results, c10::ArrayRef<Saved*> saved, plan::Op op) {
  if (call.overwritten != plan::kNone && storages_.find(storage_of(call.arguments[0].toTensor())) != call.overwritten) {
    abandon(call);  // another thread took a pointer meanwhile
  }
  if (call.overwritten != plan::kNone) adopt_clone(call, saved, op.baseline);
  call.has_saved = !saved.empty();
  const NewValues outputs = recipes_.find_new_values(call, results);

  // The inputs that this very operator has had autograd save may be read in place.
  c10::SmallVector<c10::StorageImpl*, 4> saved_inputs;
  for (const Saved* entry : saved) {
    if (!is_argument(entry->tensor, call.arguments) || knows_history_of(entry->tensor.storage())) continue;
    inputs_.add_save(entry->tensor.storage());
    saved_inputs.push_back(storage_of(entry->tensor));
  }
  const auto freed_bytes = has_goal() ? std::nullopt : std::optional(values_.evicted_bytes() + saved_.packed_bytes());
  ValueTable::Operator how = recipes_.write(call, results, outputs, freed_bytes, op);
  op.replayable = how.not_replayable_reason.empty();
  for_each_tensor(call.arguments, [&](const at::Tensor& input) { storages_.touch(storage_of(input)); });
  const plan::OpId id = values_.add_operator(scheduler_, std::move(op), std::move(how), outputs.storages, has_goal());
  describe_outputs(call, outputs, id);
  if (call.overwritten != plan::kNone) {
    saved_.attach(call.detached_saves, trace().ops[id].outputs[0], outputs.storages[0]);
    call.overwritten = plan::kNone;
  }

  const at::Tensor result = !results.empty() && results[0].isTensor() ? results[0].toTensor() : at::Tensor();
  for (Saved* entry : saved) entry->id = save(call, entry->tensor, id, result);
  for (c10::StorageImpl* input : saved_inputs) inputs_.remove_save(input);
  if (call.rule.compacts == Compacts::kIndices && !saved.empty()) {
    // For the report alone: PyTorch's own max-pool would have saved its input.
    const at::Tensor& input = call.arguments[0].toTensor();
    saved_.add({.form = SavedRecord::Form::kDropped,
                .by = id,
                .view = View(input),
                .is_waiting = false,
                .origin = storages_.find(storage_of(input)),
                .plain_bytes = input.is_leaf() ? 0 : bytes_of(input.storage())},
               {});
  }
  for (const c10::StorageImpl* storage : call.saved_elsewhere) {
    const plan::ValueId value = storages_.find(storage);
    if (value != plan::kNone && !std::exchange(values_[value].is_saved_elsewhere, true)) {
      call.bytes_saved_elsewhere += trace().values[value].bytes;
    }
  }
  inputs_.release_new_sources();
  return id;
}

// Backward.

bool Tape::catch_up() {
  try {
    if (!scheduler_.catch_up()) return false;
  } catch (const c10::OutOfMemoryError&) {  // a replay that fails changes nothing
    return false;
  }
  finish_offloading();
  return true;
}

void Tape::end_loans() {
  for (const Lent& lent : std::exchange(lent_, {})) {
    c10::StorageImpl* const storage = storage_of(lent.storage);
    const bool is_watched_otherwise =
        storages_.find(storage) != plan::kNone || inputs_.source_in(storage) != plan::kNone;
    if (lent.is_watched && !is_watched_otherwise) unwatch_writes(*storage, listener_);
  }
}

void Tape::move_on_in_backward() {
  // One node may own the saved tensors of several operators.
  if (std::exchange(borrowing_node_, running_node_id()) != running_node_id()) end_loans();
  collect_released(/*thorough=*/false, /*may_allocate=*/false);
  inputs_.stop_reading_unsaved(/*may_allocate=*/true);
}

bool Tape::notice_end_of_node() {
  if (borrowing_node_ == running_node_id()) return false;
  scheduler_.end_node();
  return true;
}

at::Tensor Tape::unpack(SavedId id, bool is_last, bool is_recorded) {
  const SavedRecord& record = saved_.all()[id];
  if (record.storage != nullptr) inputs_.note_unpacked(record.storage);
  const plan::ValueId value = record.form == SavedRecord::Form::kValue ? record.value : plan::kNone;
  at::Tensor tensor = saved_.unpack(id, is_last);
  if (value == plan::kNone || value_in(tensor.storage()) != plan::kNone) return tensor;

  // In a recorded backward, or when the program reads `_saved_self`, the tensor is the program's again, which may write
  // it.
  const bool is_programs = is_recorded || !is_in_backward();
  if (is_programs && values_[value].held && can_watch_writes(*storage_of(tensor))) {
    scheduler_.on_program_acquire(value);
    storages_.set(tensor.storage(), value);
  } else if (record.is_for_opaque_code || record.backward_overwrites_it) {
    const bool is_watched = record.is_for_opaque_code && watch_writes(*storage_of(tensor), listener_);
    lent_.push_back({tensor.storage().getWeakStorageImpl(), value, is_watched});
  }
  return tensor;
}

}  // namespace slimgrad::detail
