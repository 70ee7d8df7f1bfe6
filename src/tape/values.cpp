#include "tape/values.h"

#include <chrono>

namespace slimgrad::detail {
namespace {

size_t checksum_of(const c10::Storage& storage) {
  const OwnOperatorsGuard own;
  const at::Tensor bytes = flat_view(storage, at::kByte).cpu();
  return std::hash<std::string_view>()({static_cast<const char*>(bytes.const_data_ptr()), storage.nbytes()});
}

}  // namespace

Values::Values(const plan::Goal& goal, std::function<int64_t()> live_bytes)
    : live_bytes_(std::move(live_bytes)), scheduler_(*this, goal) {}

plan::ValueId Values::add_source(c10::Storage storage) {
  slots_.emplace_back().held = std::move(storage);
  return scheduler_.add_source();
}

plan::OpId Values::add_operator(plan::Op op, Operator how, c10::ArrayRef<c10::Storage> outputs, bool hold) {
  c10::SmallVector<int64_t, 3> bytes;
  for (const c10::Storage& output : outputs) {
    bytes.push_back(bytes_of(output));
    slots_.emplace_back().held = hold ? output : c10::Storage();
  }
  operators_.push_back(std::move(how));
  return scheduler_.add_op(std::move(op), {bytes.data(), bytes.size()});
}

void Values::remember_checksum(plan::ValueId value, const c10::Storage& storage) {
  slots_[value].checksum = checksum_of(storage);
}

const c10::Storage& Values::read(plan::ValueId value, plan::OpId by) const {
  const Slot& slot = slots_[value];
  TORCH_INTERNAL_ASSERT(slot.held, "slimgrad: an input of ", name_of(by), " is gone. Please report this.");
  TORCH_CHECK(bytes_of(slot.held) >= std::max(slot.readable_bytes, trace().values[value].bytes),
              "slimgrad: backward must recompute ", name_of(by),
              ", but the memory of one of its inputs has been freed "
              "since forward. Run that operator under slimgrad.paused().");
  if (slot.version && slot.checks_version) slot.version->enforce();
  return slot.held;
}

void Values::replay(plan::OpId op, bool in_place) {
  const auto start = std::chrono::steady_clock::now();
  const plan::Op& edges = trace().ops[op];
  c10::Storage target;
  if (edges.overwrites != plan::kNone) {
    const c10::Storage& original = read(edges.overwrites, op);
    // A backward that is still running, or the graph of a second derivative, may hold what we unpacked for it.
    target = in_place && original.use_count() == 1 ? original : copy_storage(original, 0, bytes_of(original));
    if (in_place) slots_[edges.overwrites].held = {};
  }
  Storages results =
      operators_[op].recipe([&](plan::ValueId value) { return value == edges.overwrites ? target : read(value, op); });

  for (size_t i = 0; i < results.size(); ++i) {
    const auto& checksum = slots_[edges.outputs[i]].checksum;
    TORCH_CHECK(!checksum || *checksum == checksum_of(results[i]), "slimgrad: verify=True found that ", name_of(op),
                " gave other bits when it was recomputed. One of its inputs was changed through a raw pointer, or "
                "its kernel doesn't repeat. Run it under slimgrad.paused(), or slimgrad.keep() its result.");
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Slot& slot = slots_[edges.outputs[i]];
    if (!slot.held) slot.held = std::move(results[i]);
  }
  ++replay_count_;
  replay_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Values::free(plan::ValueId value) {
  Slot& slot = slots_[value];
  if (slot.saves > 0 && !std::exchange(slot.evicted, true)) evicted_bytes_ += trace().values[value].bytes;
  slot.held = {};
}

}  // namespace slimgrad::detail
