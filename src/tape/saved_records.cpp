#include "tape/saved_records.h"

#include <algorithm>

#include "kernels/bits.h"
#include "tape/cost.h"

namespace slimgrad::detail {

SavedRecords::SavedRecords(ValueTable& values, ExternalInputs& sources, c10::Device device)
    : values_(values), sources_(sources), device_(device) {}

SaveId SavedRecords::add(SavedRecord&& save, const c10::Storage& storage) {
  const auto id = static_cast<SaveId>(saves_.size());
  const plan::ValueId value = std::exchange(save.value, plan::kNone);
  saves_.push_back(std::move(save));
  if (saves_[id].form == SavedRecord::Form::kValue) {
    if (!values_[value].held) values_[value].held = storage;
    bind(id, value);
  } else if (saves_[id].form == SavedRecord::Form::kAsItIs && storage) {
    saves_[id].storage = storage.unsafeGetStorageImpl();
    sources_.add_save(storage);
  }
  return id;
}

void SavedRecords::bind(SaveId id, plan::ValueId value) {
  saves_[id].value = value;
  by_value_[value].push_back(id);
  ++values_[value].saves;
  values_.scheduler().save(value, saves_[id].by);
}

void SavedRecords::unbind(SavedRecord& save) {
  const plan::ValueId value = std::exchange(save.value, plan::kNone);
  if (value == plan::kNone) return;
  if (--values_[value].saves == 0) by_value_.erase(value);
  values_.scheduler().on_autograd_release(value, save.by);
}

void SavedRecords::release(SaveId id) {
  SavedRecord& save = saves_[id];
  save.waiting = false;
  unbind(save);
  if (save.storage != nullptr) sources_.remove_save(save.storage);
  save.whole.reset();
  save.input.reset();
}

at::Tensor SavedRecords::unpack(SaveId id, bool last) {
  SavedRecord& save = saves_[id];
  if (save.form == SavedRecord::Form::kAsItIs || save.whole.defined())
    return save.whole.defined() ? save.whole.tensor_data() : at::Tensor();
  if (save.form == SavedRecord::Form::kDropped) return save.view.stand_in(device_);

  TORCH_CHECK(save.value != plan::kNone, "slimgrad: the backward of ", values_.name_of(save.by),
              " has used up its input. Pass retain_graph=True to read it again.");
  values_.scheduler().fetch(save.value, save.by);
  c10::Storage storage = values_[save.value].held;
  if (save.form == SavedRecord::Form::kBits) {
    const OwnOperatorsGuard own;
    const int64_t count = save.plain_bytes / static_cast<int64_t>(c10::elementSize(save.view.dtype()));
    storage = unpack_bits(flat_view(storage, at::kByte), count, save.view.dtype()).storage();
  }
  if (last && save.form == SavedRecord::Form::kBits) save.whole = save.view.of(storage);
  if (last && (save.borrowed || save.form == SavedRecord::Form::kBits)) unbind(save);
  return save.view.of(std::move(storage));
}

c10::SmallVector<SaveId, 2> SavedRecords::detach(plan::ValueId value) {
  c10::SmallVector<SaveId, 2> ids;
  if (const auto found = by_value_.find(value); found != by_value_.end()) {
    std::ranges::copy_if(found->second, std::back_inserter(ids),
                         [&](SaveId id) { return saves_[id].value == value && !saves_[id].borrowed; });
  }
  for (const SaveId id : ids) unbind(saves_[id]);
  return ids;
}

void SavedRecords::attach(c10::ArrayRef<SaveId> ids, plan::ValueId value, const c10::Storage& storage) {
  for (const SaveId id : ids) {
    SavedRecord& save = saves_[id];
    if (!save.waiting) continue;
    if (value != plan::kNone) {
      values_[value].held = storage;
      save.origin = value;
      bind(id, value);
    } else {
      save.form = SavedRecord::Form::kAsItIs;
      save.storage = storage.unsafeGetStorageImpl();
      auto input = save.input ? save.input->lock() : nullptr;
      save.whole = input ? at::Tensor(std::move(input)) : save.view.of(storage);
      sources_.add_save(storage);
    }
  }
}

bool SavedRecords::can_pack(plan::ValueId value) const {
  const auto found = by_value_.find(value);
  if (found == by_value_.end() || !values_[value].held) return false;
  const View& first = saves_[found->second.front()].view;
  return c10::isFloatingType(first.dtype()) && std::ranges::all_of(found->second, [&](SaveId id) {
           const SavedRecord& save = saves_[id];
           return save.value != value || (save.need == Need::kSign && save.view.dtype() == first.dtype());
         });
}

void SavedRecords::pack(plan::ValueId value) {
  const at::ScalarType dtype = saves_[by_value_.at(value).front()].view.dtype();
  const int64_t bytes = values_.trace().values[value].bytes;
  Recipe recipe = [value, dtype, state = KernelState::current(device_.type())](ValueLookup lookup) -> Storages {
    const KernelState::Guard as_in_forward(state);
    return {pack_positive(flat_view(lookup(value), dtype)).storage()};
  };
  const Storages bits = recipe([&](plan::ValueId) { return values_[value].held; });

  const plan::OpId op = values_.add_operator({.inputs = {value},
                                              .replayable = true,
                                              .seconds = traffic_cost(bytes).seconds,
                                              .baseline = {.forward_bytes = values_.baseline_bytes()}},
                                             {"slimgrad::pack", std::move(recipe)}, bits, /*hold=*/true);
  const plan::ValueId packed = values_.trace().ops[op].outputs[0];
  for (const SaveId id : detach(value)) {
    saves_[id].form = SavedRecord::Form::kBits;
    bind(id, packed);
  }
  values_.scheduler().on_program_release(packed);
  packed_bytes_ += bytes;
}

}  // namespace slimgrad::detail
