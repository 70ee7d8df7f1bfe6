#include "tape/value_table.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <chrono>

#include "torch/placement.h"

namespace slimgrad::detail {
namespace {

// An accelerator's meter makes room before each operator that it observes, and this may be called while room is made.
Checksum checksum_of(const ValueTable::Slot& slot, const c10::Storage& storage) {
  if (slot.elements) {
    const OwnOperatorsGuard own;
    return Checksum(slot.elements->of(storage).contiguous());
  }
  const at::DisableRecordFunctionGuard unobserved;
  return {storage, 0, slot.defined_bytes};
}

}  // namespace

ValueTable::ValueTable(c10::Device device, const plan::Scheduler& scheduler, std::function<int64_t()> live_bytes)
    : device_(device), scheduler_(scheduler), live_bytes_(std::move(live_bytes)), offloads_(device) {}

void ValueTable::note_stream(Slot& slot) const {
  if (!device_.is_cpu()) slot.stream = current_stream(device_);
}

plan::ValueId ValueTable::add_source(plan::Scheduler& scheduler, c10::Storage storage) {
  slots_.emplace_back().held = std::move(storage);
  return scheduler.add_source();
}

plan::ValueId ValueTable::add_copy(plan::Scheduler& scheduler, c10::Storage storage) {
  return scheduler.add_copy(bytes_of(slots_.emplace_back().held = std::move(storage)));
}

plan::OpId ValueTable::add_operator(plan::Scheduler& scheduler, plan::Op op, Operator how,
                                    c10::ArrayRef<c10::Storage> outputs, bool hold) {
  const bool depends_on_borrowed = std::ranges::any_of(
      op.inputs, [&](plan::ValueId input) { return slots_[input].borrowed || slots_[input].depends_on_borrowed; });
  c10::SmallVector<int64_t, 3> bytes;
  for (const c10::Storage& output : outputs) {
    bytes.push_back(bytes_of(output));
    Slot& slot = slots_.emplace_back();
    if (hold) slot.held = output;
    slot.depends_on_borrowed = depends_on_borrowed;
    slot.defined_bytes = bytes.back();
    note_stream(slot);
  }
  operators_.push_back(std::move(how));
  return scheduler.add_op(std::move(op), {bytes.data(), bytes.size()});
}

// Checksums.

void ValueTable::take_checksum(plan::ValueId value, const c10::Storage& storage, bool is_final) {
  Slot& slot = slots_[value];
  if (slot.is_checksum_final || slot.defined_bytes == 0) return;
  slot.is_checksum_final = is_final;
  if (slot.stream) order_after(*slot.stream, current_stream(device_));
  slot.checksum = checksum_of(slot, storage);
  // The memory may be freed next, and its own stream is the one that would reuse it.
  if (slot.stream) order_after(current_stream(device_), *slot.stream);
}

bool ValueTable::may_match_checksum(plan::ValueId value) {
  const Slot& slot = slots_[value];
  if (!slot.checksum) return true;
  const Checksum found = checksum_of(slot, slot.held);
  if (!found.is_on_device()) return *slot.checksum == found;
  comparisons_.add(*slot.checksum, found, scheduler_.trace().values[value].producer);
  return true;
}

void ValueTable::compare(const Checksum& expected, const Checksum& found, plan::OpId op) {
  if (found.is_on_device()) return comparisons_.add(expected, found, op);
  if (expected != found) throw_mismatch(op);
}

void ValueTable::check_replays() {
  if (const auto op = comparisons_.take_first_difference()) throw_mismatch(*op);
}

void ValueTable::throw_mismatch(plan::OpId op) const {
  TORCH_CHECK(!has_lost_weight_, "slimgrad: backward must recompute ", operators_[op].name,
              ", but a weight has been changed since an earlier backward of the same graph, and there was no room to "
              "keep the old one. Discard this backward's gradients. Change weights after the last backward, or give a "
              "larger budget.");
  TORCH_CHECK(false, "slimgrad: ", operators_[op].name,
              " gave other bits when it was recomputed, so this backward's gradients must be discarded. Since forward, "
              "its result or something that it was computed from has been written through an older NumPy array or "
              "pointer, or a backend's flag or a variable that custom code reads has changed; or else a kernel doesn't "
              "repeat. Make that change after "
              "backward, run the operator under slimgrad.paused(), or slimgrad.keep() its result. With verify=True, "
              "this error names the first operator that differs.");
}

// What the scheduler decides.

const c10::Storage& ValueTable::read(plan::ValueId value, plan::OpId by) const {
  const Slot& slot = slots_[value];
  const std::string_view name = operators_[by].name;
  TORCH_INTERNAL_ASSERT(slot.held, "slimgrad: an input of ", name, " is gone. Please report this.");
  const int64_t bytes = slot.borrowed ? slot.borrowed->readable_bytes : scheduler_.trace().values[value].bytes;
  TORCH_CHECK(bytes_of(slot.held) >= bytes, "slimgrad: backward must recompute ", name,
              ", but the memory of one of its inputs has been freed since forward. Run that operator under "
              "slimgrad.paused().");
  if (slot.borrowed && slot.borrowed->checks_version) slot.borrowed->version.enforce();
  return slot.held;
}

void ValueTable::replay(plan::OpId op, bool in_place) {
  const auto start = std::chrono::steady_clock::now();
  const plan::Trace& trace = scheduler_.trace();
  const plan::Op& edges = trace.ops[op];
  c10::Storage target;
  c10::Storage elsewhere;
  if (edges.overwrites != plan::kNone) {
    const c10::Storage& original = read(edges.overwrites, op);
    // A backward that is still running, or the graph of a second derivative, may hold what we unpacked for it.
    const bool must_stay = !in_place || original.use_count() > 1;
    if (must_stay && operators_[op].can_write_elsewhere) elsewhere = allocate_storage(bytes_of(original), device_);
    target = must_stay && !elsewhere ? copy_storage(original, 0, bytes_of(original)) : original;
    if (in_place) slots_[edges.overwrites].held = {};
  }
  Storages results = operators_[op].recipe([&](plan::ValueId value) {
    if (trace.values[value].producer == op) return elsewhere ? elsewhere : slots_[value].held;
    return value == edges.overwrites ? target : read(value, op);
  });

  // An output that can have no checksum is vouched for by the others, even by those that weren't needed again.
  const bool checks_all =
      std::ranges::any_of(edges.outputs, [&](plan::ValueId output) { return slots_[output].defined_bytes == 0; });
  for (size_t i = 0; i < results.size(); ++i) {
    const Slot& slot = slots_[edges.outputs[i]];
    if (slot.checksum && (!slot.held || checks_all)) {
      compare(*slot.checksum, checksum_of(slot, results[i]), op);
    }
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
  if (slot.saves > 0) {
    if (!std::exchange(slot.was_evicted, true)) evicted_bytes_ += scheduler_.trace().values[value].bytes;
    if (slot.held && !slot.elements && !offloads_.has_copy_of(value))
      take_checksum(value, slot.held, /*is_final=*/true);
  }
  slot.held = {};
}

bool ValueTable::store(plan::ValueId value) {
  Slot& slot = slots_[value];
  if (bytes_of(slot.held) != scheduler_.trace().values[value].bytes) return false;
  // The stream that the memory belongs to is the one that must wait for the copy before it reuses it.
  const c10::OptionalStreamGuard on_its_stream(slot.stream);
  slot.was_offloaded = offloads_.send(value, slot.held);
  return slot.was_offloaded;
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
