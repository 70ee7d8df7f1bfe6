#include "tape/saved_records.h"

#include <algorithm>

#include "kernels/bits.h"
#include "rules/cost.h"

namespace slimgrad::detail {

using Form = SavedRecord::Form;

SavedRecords::SavedRecords(ValueTable& values, plan::Scheduler& scheduler, ExternalInputs& inputs, c10::Device device)
    : values_(values), scheduler_(scheduler), inputs_(inputs), device_(device) {}

SavedId SavedRecords::add(SavedRecord&& record, const c10::Storage& storage) {
  const auto id = static_cast<SavedId>(records_.size());
  const plan::ValueId value = std::exchange(record.value, plan::kNone);
  SavedRecord& added = records_.emplace_back(std::move(record));
  if (added.form == Form::kValue) {
    if (!values_[value].held) values_[value].held = storage;
    // A write to the logits must not change the gradient, so one that the trap misses has to be an error.
    if (added.backward_overwrites_it) values_.take_checksum(value, storage, /*is_final=*/true);
    bind(id, value);
  } else if (added.form == Form::kAsItIs && storage) {
    added.storage = storage_of(storage);
    inputs_.add_save(storage);
  } else if (added.form == Form::kDropped && storage) {
    added.original = storage.getWeakStorageImpl();
  }
  return id;
}

void SavedRecords::bind(SavedId id, plan::ValueId value) {
  records_[id].value = value;
  by_value_[value].push_back(id);
  ++values_[value].saves;
  scheduler_.save(value, records_[id].by);
}

void SavedRecords::unbind(SavedRecord& record) {
  const plan::ValueId value = std::exchange(record.value, plan::kNone);
  if (value == plan::kNone) return;
  if (--values_[value].saves == 0) by_value_.erase(value);
  scheduler_.on_autograd_release(value, record.by);
}

void SavedRecords::on_autograd_release(SavedId id) {
  SavedRecord& record = records_[id];
  record.is_waiting = false;
  unbind(record);
  if (record.storage != nullptr) inputs_.remove_save(record.storage);
  record.tensor.reset();
  record.input.reset();
  record.original.reset();
  inputs_.stop_reading_unsaved(/*may_allocate=*/false);  // the next unpack may be a whole checkpointed block away
}

// A node unpacks each tensor once in a backward. Anyone else who asks is reading `_saved_self` or the like.
void SavedRecords::check_stand_in_is_for_its_node(SavedRecord& record) {
  const BackwardId backward = current_backward();
  TORCH_CHECK(
      backward != BackwardId::kNone && std::exchange(record.stood_in_for, backward) != backward,
      "slimgrad: the program reads a tensor of sizes ", record.view.sizes(), " that ", values_.describe(record.by).name,
      " saved, but the scope has kept only its ", record.form == Form::kDropped ? "shape" : "signs",
      ", which is all that backward needs. Run that operator under slimgrad.paused() to look at what it saves.");
}

// A value that only the scheduler holds won't do, or the baselines would depend on what it evicts.
c10::Storage SavedRecords::original_of(const SavedRecord& record) const {
  const bool is_released =
      record.origin != plan::kNone && scheduler_.trace().values[record.origin].released != plan::kNever;
  c10::Storage storage = record.original && !is_released ? c10::Storage(record.original->lock()) : c10::Storage();
  return storage && bytes_of(storage) >= record.view.begin_byte() + record.view.span_bytes() ? storage : c10::Storage();
}

int64_t SavedRecords::stand_in_bytes(const SavedRecord& record) const {
  if (record.form == Form::kBits) return record.plain_bytes;
  return record.form == Form::kDropped && !original_of(record) ? record.view.span_bytes() : 0;
}

int64_t& SavedRecords::stood_in_bytes(plan::OpId by) {
  const std::pair node(current_backward(), by);
  if (std::exchange(running_node_, node) != node) stood_in_bytes_ = 0;
  return stood_in_bytes_;
}

at::Tensor SavedRecords::stand_in_for(const SavedRecord& record) {
  if (c10::Storage original = original_of(record)) return record.view.of(std::move(original));
  const int64_t bytes_before = values_.baseline_bytes();  // it doesn't change in a step that isn't measured
  at::Tensor stand_in = record.view.stand_in(device_);
  stood_in_bytes(record.by) += std::max<int64_t>(values_.baseline_bytes() - bytes_before, 0);
  return stand_in;
}

at::Tensor SavedRecords::unpack(SavedId id, bool is_last) {
  SavedRecord& record = records_[id];
  if (record.form == Form::kAsItIs) return record.tensor.defined() ? record.tensor.tensor_data() : at::Tensor();
  if (record.form != Form::kValue) check_stand_in_is_for_its_node(record);
  if (record.form == Form::kDropped) return stand_in_for(record);

  const std::string_view name = values_.describe(record.by).name;
  TORCH_CHECK(record.value != plan::kNone, "slimgrad: the backward of ", name,
              " has used up its input. Pass retain_graph=True to read it again.");
  const bool was_held = static_cast<bool>(values_[record.value].held);
  scheduler_.fetch(record.value, record.by, stood_in_bytes(record.by));
  TORCH_CHECK(
      !record.backward_overwrites_it || !was_held || values_.may_match_checksum(record.value),
      "slimgrad: the input of ", name,
      " was written through a pointer between forward and backward. Write it after backward, or write a clone.");
  c10::Storage storage = values_[record.value].held;
  if (record.form == Form::kBits) {
    const OwnOperatorsGuard own;
    const int64_t count = record.plain_bytes / static_cast<int64_t>(c10::elementSize(record.view.dtype()));
    storage = unpack_bits(flat_view(storage, at::kByte), count, record.view.dtype()).storage();
  }
  if (is_last && (record.backward_overwrites_it || record.form == Form::kBits)) unbind(record);
  return record.view.of(std::move(storage));
}

std::pair<at::Tensor, int64_t> SavedRecords::peek(SavedId id, bool takes_zeros) {
  const SavedRecord& record = records_[id];
  if (record.form == Form::kAsItIs) return {record.tensor.defined() ? record.tensor.tensor_data() : at::Tensor(), 0};
  if (record.form == Form::kValue && record.value != plan::kNone && values_[record.value].held) {
    return {record.view.of(values_[record.value].held), 0};
  }
  if (c10::Storage original = original_of(record)) return {record.view.of(std::move(original)), 0};
  const bool is_number = c10::isFloatingType(record.view.dtype()) || c10::isComplexType(record.view.dtype());
  TORCH_CHECK(is_number || takes_zeros || record.view.dtype() == at::kBool || record.form == Form::kDropped,
              "slimgrad: nothing can stand in for these indices.");
  const bool is_value = record.form == Form::kValue && record.value != plan::kNone && is_number;
  if (is_value && last_peeked_ && last_peeked_->first == record.value) {  // such as a fused query, key and value
    if (c10::Storage shared{last_peeked_->second.lock()}) return {record.view.of(std::move(shared)), 0};
  }
  const at::Tensor stand_in =
      is_value ? record.view.of(allocate_storage(scheduler_.trace().values[record.value].bytes, device_))
               : record.view.stand_in(device_);
  if (is_value) last_peeked_.emplace(record.value, stand_in.storage().getWeakStorageImpl());
  flat_view(stand_in.storage(), record.view.dtype()).fill_(takes_zeros && !is_number ? 0 : 1);
  return {stand_in, bytes_of(stand_in.storage())};
}

c10::SmallVector<SavedId, 2> SavedRecords::detach(plan::ValueId value) {
  c10::SmallVector<SavedId, 2> ids;
  if (const auto found = by_value_.find(value); found != by_value_.end()) {
    std::ranges::copy_if(found->second, std::back_inserter(ids), [&](SavedId id) {
      return records_[id].value == value && !records_[id].backward_overwrites_it;
    });
  }
  for (const SavedId id : ids) unbind(records_[id]);
  return ids;
}

void SavedRecords::attach(c10::ArrayRef<SavedId> ids, plan::ValueId value, const c10::Storage& storage) {
  for (const SavedId id : ids) {
    SavedRecord& record = records_[id];
    if (!record.is_waiting) continue;
    if (value != plan::kNone) {
      values_[value].held = storage;
      record.origin = value;
      bind(id, value);
    } else {
      record.form = Form::kAsItIs;
      record.storage = storage_of(storage);
      auto input = record.input ? record.input->lock() : nullptr;
      record.tensor = input ? at::Tensor(std::move(input)) : record.view.of(storage);
      inputs_.add_save(storage);
    }
  }
}

bool SavedRecords::needs_values_of(plan::ValueId value) const {
  const auto found = by_value_.find(value);
  return found != by_value_.end() && std::ranges::any_of(found->second, [&](SavedId id) {
           return records_[id].value == value && records_[id].need == Need::kValues;
         });
}

bool SavedRecords::can_pack_signs(plan::ValueId value) const {
  const auto found = by_value_.find(value);
  if (found == by_value_.end() || !values_[value].held) return false;
  const View& first = records_[found->second.front()].view;
  return c10::isFloatingType(first.dtype()) && std::ranges::all_of(found->second, [&](SavedId id) {
           const SavedRecord& record = records_[id];
           return record.value != value || (record.need == Need::kSign && record.view.dtype() == first.dtype());
         });
}

void SavedRecords::pack_signs(plan::ValueId value) {
  const at::ScalarType dtype = records_[by_value_.at(value).front()].view.dtype();
  const int64_t bytes = scheduler_.trace().values[value].bytes;
  Recipe recipe = [value, dtype, state = KernelState::current(device_.type())](ValueLookup lookup) -> Storages {
    const KernelState::Guard as_in_forward(state, /*sets_process=*/false);
    return {pack_positive(flat_view(lookup(value), dtype)).storage()};
  };
  const Storages bits = recipe([&](plan::ValueId) { return values_[value].held; });

  const plan::OpId op = values_.add_operator(scheduler_,
                                             {.inputs = {value},
                                              .replayable = true,
                                              .seconds = traffic_cost(bytes, device_).seconds,
                                              .baseline = {.forward_bytes = values_.baseline_bytes()}},
                                             {"packing signs", std::move(recipe)}, bits, /*hold=*/true);
  const plan::ValueId packed = scheduler_.trace().ops[op].outputs[0];
  for (const SavedId id : detach(value)) {
    records_[id].form = Form::kBits;
    bind(id, packed);
  }
  scheduler_.on_program_release(packed);
  packed_bytes_ += bytes;
}

}  // namespace slimgrad::detail
