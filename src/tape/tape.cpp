#include "tape/tape.h"

#include <slimgrad/bytes.h>

#include <algorithm>

#include "tape/cost.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

// Under a budget, an operator's inputs from outside are copied up to this size, or this share of its outputs.
constexpr int64_t kAlwaysCopiedBytes = 64_KiB;
constexpr int64_t kOutputBytesPerCopiedByte = 4;

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && bytes_of(tensor) == bytes_of(tensor.storage());
}

bool is_weight(const Tape::Call& call, const at::Tensor& tensor) {
  if (call.info.work != Work::kProduct && call.info.work != Work::kConvolution) return false;
  const bool has_addend = call.info.work == Work::kProduct && call.arguments.size() > 3;
  return tensor.is_same(call.arguments[has_addend ? 2 : 1].toTensor());
}

/// Visits the tensor arguments, and says of each whether a replay needs its contents.
template <typename Visit>
void for_each_input(const Tape::Call& call, const Visit& visit) {
  const auto written = call.info.written_by(call.arguments);
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const bool is_output = std::ranges::find(written, i) != written.end();
    for_each_tensor(call.arguments[i],
                    [&](const at::Tensor& tensor) { visit(tensor, !is_output && tensor.numel() > 0); });
  }
}

}  // namespace

Tape::Tape(Options options)
    : device_(options.device),
      goal_(options.goal),
      verify_(options.verify),
      values_(options.device, options.goal, std::move(options.live_bytes)),
      buffers_(values_, options.listener),
      sources_(values_, options.device, options.listener),
      saves_(values_, sources_, options.device) {}

void Tape::set_goal(const plan::Goal& goal) {
  goal_ = goal;
  scheduler().set_goal(goal);
}

// Writes.

c10::SmallVector<SaveId, 2> Tape::end_value(plan::ValueId value, const c10::Storage& storage, c10::Storage snapshot) {
  auto detached = saves_.detach(value);
  ValueTable::Slot& slot = values_[value];
  if (!scheduler().is_relied_on(value)) {
    slot.evicted = slot.evicted || slot.saves > 0;
    slot.held = {};
    scheduler().discard(value);
    return detached;
  }
  if (slot.held.is_alias_of(storage)) {
    if (!snapshot) snapshot = copy_storage(storage, 0, bytes_of(storage));
    slot.held = std::move(snapshot);
  }
  scheduler().on_program_release(value);
  return detached;
}

void Tape::before_write(const c10::Storage& storage, c10::Storage snapshot) {
  c10::StorageImpl* const key = storage.unsafeGetStorageImpl();
  const plan::ValueId value = buffers_.find(key);
  if (value == plan::kNone) return sources_.before_write(key, std::move(snapshot));
  const auto detached = end_value(value, storage, std::move(snapshot));
  buffers_.remove(key);
  saves_.attach(detached, plan::kNone, storage);
}

void Tape::keep(const c10::Storage& storage) {
  kept_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  if (buffers_.find(storage.unsafeGetStorageImpl()) != plan::kNone) before_write(storage);
}

void Tape::forget_unsaved() {
  for (const c10::Storage& storage : buffers_.storages()) {
    const plan::ValueId value = buffers_.find(storage.unsafeGetStorageImpl());
    if (values_[value].saves == 0 && !scheduler().is_relied_on(value)) before_write(storage);
  }
  scheduler().forget_discarded();
}

void Tape::collect(bool thorough, bool may_allocate) {
  if (may_allocate) sources_.retire_unsaved();
  if (sources_.notice_withdrawal()) end_block();
  values_.offloads().poll();
  buffers_.collect(thorough, [&](plan::ValueId value) {
    if (saves_.can_pack(value)) {
      if (!may_allocate) return false;
      saves_.pack(value);
    }
    scheduler().on_program_release(value);
    return true;
  });
}

// See Note [Sharded blocks].
void Tape::cut_histories() {
  collect(/*thorough=*/true, /*may_allocate=*/true);
  block_has_ended_ = false;
  for (const c10::Storage& storage : buffers_.storages()) {
    const plan::ValueId value = buffers_.find(storage.unsafeGetStorageImpl());
    if (!values_[value].reads_shared) continue;
    const plan::OpId producer = trace().values[value].producer;
    plan::Op op{.seconds = trace().ops[producer].seconds, .baseline = {.forward_bytes = values_.baseline_bytes()}};
    ValueTable::Operator how{.name = values_.name_of(producer),
                             .obstacle = "it leaves a block whose weights are sharded"};
    const auto saves = end_value(value, storage, {});
    const plan::OpId id = values_.add_operator(std::move(op), std::move(how), storage, holds_unsaved());
    buffers_.set(storage, trace().ops[id].outputs[0]);
    saves_.attach(saves, trace().ops[id].outputs[0], storage);
  }
}

// Recording.

Tape::Call Tape::prepare(const c10::OperatorHandle& op, const OperatorInfo& info,
                         c10::ArrayRef<c10::IValue> arguments) {
  if (block_has_ended_) cut_histories();
  Call call{op, info};
  call.arguments.append(arguments.begin(), arguments.end());
  for (const size_t index : info.written_by(arguments)) {
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) { before_write(tensor.storage()); });
  }
  if (info.in_place) {
    const c10::Storage& target = arguments[0].toTensor().storage();
    const plan::ValueId value = buffers_.find(target.unsafeGetStorageImpl());
    if (value == plan::kNone) {
      before_write(target);
    } else {
      call.detached_saves = end_value(value, target, {});
      call.overwritten = value;
    }
  }
  return call;
}

void Tape::abandon(Call& call) {
  if (call.overwritten == plan::kNone) return;
  const c10::Storage& target = call.arguments[0].toTensor().storage();
  if (buffers_.find(target.unsafeGetStorageImpl()) != plan::kNone) buffers_.remove(target.unsafeGetStorageImpl());
  saves_.attach(std::exchange(call.detached_saves, {}), plan::kNone, target);
  call.overwritten = plan::kNone;
}

plan::OpId Tape::add_pause() {
  return values_.add_operator({.baseline = {.forward_bytes = values_.baseline_bytes()}}, {"code outside the scope"}, {},
                              false);
}

Tape::Outputs Tape::find_outputs(const Call& call, c10::ArrayRef<c10::IValue> results) const {
  Outputs outputs;
  if (!call.info.builtin) return outputs;
  size_t position = 0;
  for_each_tensor(results, [&](const at::Tensor& result) {
    const size_t here = position++;
    if (!is_plain(result) || result.device() != device_) return;
    const c10::Storage& storage = result.storage();
    if (here != 0 || call.overwritten == plan::kNone) {
      // Some operators return a view although their schema doesn't say so.
      bool is_new = storage.nbytes() > 0 && storage.resizable() && can_watch_writes(*storage_of(result));
      for_each_tensor(call.arguments, [&](const at::Tensor& input) { is_new = is_new && !input.is_alias_of(result); });
      for (const c10::Storage& earlier : outputs.storages) is_new = is_new && !earlier.is_alias_of(storage);
      if (!is_new) return;
    }
    outputs.storages.push_back(storage);
    outputs.records.push_back({here, View(result), bytes_of(storage)});
  });
  return outputs;
}

std::string_view Tape::find_obstacle(const Call& call, const Outputs& outputs, bool compute_bound) {
  const OperatorInfo& info = call.info;
  if (!info.work || outputs.storages.empty()) return "its operator is not known to repeat bit for bit";
  if (!device_.is_cpu()) {
    if (info.name == "cumsum") return "its operator does not repeat bit for bit on an accelerator";
    if (info.work == Work::kConvolution && at::globalContext().benchmarkCuDNN()) {
      return "with cudnn.benchmark, backward's thread may choose another algorithm";
    }
  }
  const bool drops_out = info.dropout_probability && call.arguments[*info.dropout_probability].toDouble() != 0;
  if (drops_out || (info.work == Work::kRandom && !call.has_private_generator)) {
    return "its operator draws from the global generator";
  }
  const bool is_free = goal_.kind == plan::Goal::Kind::kFree;
  if (is_free && compute_bound) return "recomputing it takes time, and there is no budget";
  if (info.work == Work::kAllocation) return {};

  std::string_view obstacle;
  int64_t copy_bytes = 0;
  int64_t served_bytes = outputs.records[0].bytes;
  for_each_input(call, [&](const at::Tensor& input, bool is_read) {
    if (!is_read) return;
    const plan::ValueId value = buffers_.find(storage_of(input));
    if (value == plan::kNone) {
      const auto bytes = sources_.copy_bytes(input, is_weight(call, input));
      if (!bytes) obstacle = "one of its inputs can't be copied";
      copy_bytes += bytes.value_or(0);
      // One copy serves every operator that reads the same bytes, so those that went without count too.
      if (bytes > 0)
        served_bytes = std::max(served_bytes, wanted_for_bytes_[storage_of(input)] += outputs.records[0].bytes);
    } else if (values_[value].blank &&
               !(info.fills && input.is_same(call.arguments[0].toTensor()) && covers_storage(input))) {
      obstacle = "it was computed from uninitialised memory";
    } else if (bytes_of(input.storage()) != trace().values[value].bytes) {
      obstacle = "one of its inputs was resized";
    }
  });
  if (!obstacle.empty()) return obstacle;

  // Without a budget the peak must not rise, so copies are paid for out of what has been saved.
  const bool is_paid = !is_free || copied_bytes_ + copy_bytes <= (values_.evicted_bytes() + saves_.packed_bytes()) / 2;
  const bool is_small = copy_bytes <= std::max(kAlwaysCopiedBytes, served_bytes / kOutputBytesPerCopiedByte);
  if (copy_bytes > 0 && !(is_small && is_paid)) {
    return "one of its inputs is large, and the program is free to change it before backward";
  }
  if (copy_bytes > 0) {
    for_each_tensor(call.arguments, [&](const at::Tensor& input) { wanted_for_bytes_.erase(storage_of(input)); });
  }
  copied_bytes_ += copy_bytes;
  return {};
}

Recipe Tape::write_recipe(const Call& call, const Outputs& outputs, std::vector<plan::ValueId>& inputs) {
  if (call.info.work == Work::kAllocation) {
    return [bytes = outputs.records[0].bytes, device = device_](ValueLookup) -> Storages {
      return {allocate_storage(bytes, device)};
    };
  }
  if (const auto state = KernelState::current(device_.type()); !kernel_state_ || state != *kernel_state_) {
    kernel_state_ = std::make_shared<const KernelState>(state);
  }
  Recipe recipe = RecordedCall(call.op, call.arguments, device_, kernel_state_);
  RecordedCall& recorded = *recipe.target<RecordedCall>();  // filled in where it stays: views are slow to move
  recorded.outputs = outputs.records;
  inputs.reserve(call.arguments.size());
  for_each_input(call, [&](const at::Tensor& input, bool is_read) {
    const plan::ValueId value = buffers_.find(storage_of(input));
    const bool is_target = value != plan::kNone && value == call.overwritten;
    const TensorArgument& argument = recorded.tensors.emplace_back(
        is_read && value == plan::kNone ? sources_.argument(input, is_weight(call, input))
                                        : TensorArgument{View(input), is_read || is_target ? value : plan::kNone});
    if (argument.value != plan::kNone) inputs.push_back(argument.value);
  });
  if (recorded.outputs.size() == 3 && call.info.name == "native_batch_norm") {
    recorded.statistics = static_cast<plan::ValueId>(trace().values.size()) + 1;
  }
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
  return recipe;
}

SaveId Tape::save(const Call& call, const at::Tensor& tensor, plan::OpId by, const at::Tensor& result) {
  if (!is_plain(tensor) || tensor.device() != device_) return saves_.add({.by = by}, {});

  SavedRecord save{.by = by, .view = View(tensor)};
  save.need = kept_.count(storage_of(tensor)) > 0 ? Need::kValues : need_of(call.op, call.arguments, tensor);
  save.origin = buffers_.find(storage_of(tensor));
  const bool is_activation = save.origin != plan::kNone || !(tensor.is_view() ? tensor._base() : tensor).is_leaf();
  if (is_activation) save.plain_bytes = bytes_of(tensor.storage());
  if (is_activation && save.need == Need::kShape) {
    save.form = SavedRecord::Form::kDropped;
  } else if (save.origin != plan::kNone) {
    save.form = SavedRecord::Form::kValue;
    save.value = save.origin;
    if (is_argument(tensor, call.arguments) && !tensor.is_same(result))
      save.input = WeakTensor(tensor.getIntrusivePtr());
    save.borrowed = call.info.borrows_input && tensor.is_same(call.arguments[0].toTensor());
    if (values_[save.value].blank) scheduler().pin(save.value);
  }
  if (call.info.compacts && tensor.scalar_type() != at::kLong) {
    save.compact = true;
    save.plain_bytes =
        call.info.compacts == Compacts::kMask ? bytes_of(result) : result.numel() * int64_t{sizeof(int64_t)};
  }
  return saves_.add(std::move(save), tensor.storage());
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
  if (found == saved.end() || values_[original].blank) return;
  const at::Tensor& clone = (*found)->tensor;

  plan::Op op{.inputs = {original}, .replayable = true, .baseline = baseline};
  ValueTable::Operator how{values_.name_of(trace().values[original].producer)};
  // A clone of the whole storage needs no replay of its own: the operator is recorded as working on it.
  const bool is_whole = covers_storage(target) && View(clone) == View(target);
  if (is_whole) {
    op.overwrites = original;
    how.recipe = [original](ValueLookup lookup) { return Storages{lookup(original)}; };
  } else {
    op.seconds = traffic_cost(2 * bytes_of(clone)).seconds;
    how.recipe = [original, from = View(target), to = View(clone), device = device_](ValueLookup lookup) {
      const OwnOperatorsGuard own;
      return Storages{to.stand_in(device).copy_(from.of(lookup(original))).storage()};
    };
  }
  // The scheduler keeps a discarded value's history only until the next operator, so this one reads it for both.
  const plan::OpId id = values_.add_operator(std::move(op), std::move(how), clone.storage(), holds_unsaved());
  const plan::ValueId value = trace().ops[id].outputs[0];
  buffers_.set(clone.storage(), value);
  if (is_whole) buffers_.set(target.storage(), call.overwritten = value);
}

plan::OpId Tape::commit(Call& call, c10::ArrayRef<c10::IValue> results, c10::ArrayRef<Saved*> saved, plan::Op op) {
  if (call.overwritten != plan::kNone && buffers_.find(storage_of(call.arguments[0].toTensor())) != call.overwritten) {
    abandon(call);  // another thread took a pointer meanwhile
  }
  if (call.overwritten != plan::kNone) adopt_clone(call, saved, op.baseline);
  const auto id = static_cast<plan::OpId>(trace().ops.size());
  const Outputs outputs = find_outputs(call, results);

  // The inputs that this very operator has had autograd save may be read in place.
  c10::SmallVector<c10::StorageImpl*, 4> saved_inputs;
  for (const Saved* entry : saved) {
    if (!is_argument(entry->tensor, call.arguments) || buffers_.find(storage_of(entry->tensor)) != plan::kNone)
      continue;
    sources_.add_save(entry->tensor.storage());
    saved_inputs.push_back(storage_of(entry->tensor));
  }
  ValueTable::Operator how{call.info.name};
  if (call.info.work && !outputs.storages.empty()) {
    const Cost cost = cost_of(*call.info.work, call.arguments, results);
    op.seconds = cost.seconds;
    op.compute_bound = cost.compute_bound;
  } else {
    for (const c10::Storage& output : outputs.storages) op.seconds += traffic_cost(2 * bytes_of(output)).seconds;
  }
  how.obstacle = find_obstacle(call, outputs, op.compute_bound);
  op.replayable = how.obstacle.empty();
  if (op.replayable) {
    how.recipe = write_recipe(call, outputs, op.inputs);
    op.overwrites = call.overwritten;
  }
  for_each_tensor(call.arguments, [&](const at::Tensor& input) { buffers_.touch(storage_of(input)); });
  values_.add_operator(std::move(op), std::move(how), outputs.storages, holds_unsaved());

  for (size_t i = 0; i < outputs.storages.size(); ++i) {
    const plan::ValueId value = trace().ops[id].outputs[i];
    buffers_.set(outputs.storages[i], value);
    values_[value].blank = call.info.work == Work::kAllocation;
    const View& view = outputs.records[i].view;
    values_[value].filled_bytes = i == 0 && call.overwritten != plan::kNone ? values_[call.overwritten].filled_bytes
                                                                            : view.begin_byte() + view.span_bytes();
    // A recurrent layer's last result is its workspace, whose padding is uninitialised.
    const bool is_workspace = call.info.work == Work::kRecurrent && i + 1 == outputs.storages.size();
    if (verify_ && trace().ops[id].replayable && !values_[value].blank && !is_workspace) {
      values_.remember_checksum(value, outputs.storages[i]);
    }
  }
  if (call.overwritten != plan::kNone) {
    saves_.attach(call.detached_saves, trace().ops[id].outputs[0], outputs.storages[0]);
    call.overwritten = plan::kNone;
  }
  const at::Tensor result = !results.empty() && results[0].isTensor() ? results[0].toTensor() : at::Tensor();
  for (Saved* entry : saved) entry->id = save(call, entry->tensor, id, result);
  for (c10::StorageImpl* input : saved_inputs) sources_.remove_save(input);
  if (call.info.compacts == Compacts::kIndices && !saved.empty()) note_dropped_input(call.arguments[0].toTensor(), id);
  sources_.release_new();
  return id;
}

// For the report alone: PyTorch's own operator would have saved it.
void Tape::note_dropped_input(const at::Tensor& input, plan::OpId by) {
  saves_.add({.form = SavedRecord::Form::kDropped,
              .by = by,
              .view = View(input),
              .waiting = false,
              .origin = buffers_.find(storage_of(input)),
              .plain_bytes = input.is_leaf() ? 0 : bytes_of(input.storage())},
             {});
}

}  // namespace slimgrad::detail
