#include "tape/value_table.h"

#include <algorithm>
#include <chrono>

#include "torch/placement.h"

namespace slimgrad::detail {
namespace {

size_t checksum_of(const c10::Storage& storage, int64_t most_bytes) {
  const OwnOperatorsGuard own;
  const at::Tensor bytes = flat_view(storage, at::kByte).slice(0, 0, most_bytes).cpu();
  return std::hash<std::string_view>()({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

}  // namespace

ValueTable::ValueTable(c10::Device device, const plan::Goal& goal, std::function<int64_t()> live_bytes)
    : device_(device), live_bytes_(std::move(live_bytes)), offloads_(device), scheduler_(*this, goal) {}

void ValueTable::note_stream(Slot& slot) const {
  if (!device_.is_cpu()) slot.stream = current_stream(device_);
}

plan::ValueId ValueTable::add_source(c10::Storage storage) {
  slots_.emplace_back().held = std::move(storage);
  return scheduler_.add_source();
}

plan::OpId ValueTable::add_operator(plan::Op op, Operator how, c10::ArrayRef<c10::Storage> outputs, bool hold) {
  const bool reads_shared = std::ranges::any_of(
      op.inputs, [&](plan::ValueId input) { return slots_[input].version || slots_[input].reads_shared; });
  c10::SmallVector<int64_t, 3> bytes;
  for (const c10::Storage& output : outputs) {
    bytes.push_back(bytes_of(output));
    slots_.emplace_back().held = hold ? output : c10::Storage();
    slots_.back().reads_shared = reads_shared;
    note_stream(slots_.back());
  }
  operators_.push_back(std::move(how));
  return scheduler_.add_op(std::move(op), {bytes.data(), bytes.size()});
}

void ValueTable::remember_checksum(plan::ValueId value, const c10::Storage& storage) {
  slots_[value].checksum = checksum_of(storage, slots_[value].filled_bytes);
}

const c10::Storage& ValueTable::read(plan::ValueId value, plan::OpId by) const {
  const Slot& slot = slots_[value];
  TORCH_INTERNAL_ASSERT(slot.held, "slimgrad: an input of ", name_of(by), " is gone. Please report this.");
  TORCH_CHECK(bytes_of(slot.held) >= std::max(slot.readable_bytes, trace().values[value].bytes),
              "slimgrad: backward must recompute ", name_of(by),
              ", but the memory of one of its inputs has been freed "
              "since forward. Run that operator under slimgrad.paused().");
  if (slot.version && slot.checks_version) slot.version->enforce();
  return slot.held;
}

void ValueTable::replay(plan::OpId op, bool in_place) {
  const auto start = std::chrono::steady_clock::now();
  const plan::Op& edges = trace().ops[op];
  c10::Storage target;
  if (edges.overwrites != plan::kNone) {
    const c10::Storage& original = read(edges.overwrites, op);
    // A backward that is still running, or the graph of a second derivative, may hold what we unpacked for it.
    target = in_place && original.use_count() == 1 ? original : copy_storage(original, 0, bytes_of(original));
    if (in_place) slots_[edges.overwrites].held = {};
  }
  Storages results = operators_[op].recipe([&](plan::ValueId value) {
    if (trace().values[value].producer == op) return slots_[value].held;
    return value == edges.overwrites ? target : read(value, op);
  });

  for (size_t i = 0; i < results.size(); ++i) {
    const Slot& slot = slots_[edges.outputs[i]];
    TORCH_CHECK(!slot.checksum || *slot.checksum == checksum_of(results[i], slot.filled_bytes),
                "slimgrad: verify=True found that ", name_of(op),
                " gave other bits when it was recomputed. One of its inputs was changed through a raw pointer, or "
                "its kernel doesn't repeat. Run it under slimgrad.paused(), or slimgrad.keep() its result.");
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Slot& slot = slots_[edges.outputs[i]];
    if (slot.held) continue;
    slot.held = std::move(results[i]);
    note_stream(slot);
  }
  ++replay_count_;
  replay_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void ValueTable::free(plan::ValueId value) {
  Slot& slot = slots_[value];
  if (slot.saves > 0 && !std::exchange(slot.evicted, true)) evicted_bytes_ += trace().values[value].bytes;
  slot.held = {};
}

bool ValueTable::store(plan::ValueId value) {
  Slot& slot = slots_[value];
  if (bytes_of(slot.held) != trace().values[value].bytes) return false;
  if (slot.stream) order_after(*slot.stream, current_stream(device_));
  slot.offloaded = offloads_.send(value, slot.held);
  return slot.offloaded;
}

void ValueTable::load(plan::ValueId value, int64_t level_bytes) {
  if (const int64_t bytes = offloads_.bytes_to_receive(value); bytes > 0) settle(level_bytes - bytes);
  slots_[value].held = offloads_.receive(value);
}

void ValueTable::settle(int64_t level_bytes) {
  if (offloads_.transit_bytes() > 0) offloads_.shed(live_bytes_() - level_bytes);
}

void ValueTable::prefetch(int64_t level_bytes) {
  offloads_.prefetch(level_bytes - live_bytes_(), [&](plan::ValueId value) { return scheduler_.is_awaited(value); });
}

}  // namespace slimgrad::detail
