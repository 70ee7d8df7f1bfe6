#include "tape/offloads.h"

#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kMostLeaving = 8;
constexpr size_t kMostReturning = 2;

}  // namespace

bool Offloads::send(plan::ValueId value, const c10::Storage& storage) {
  if (leaving_.size() >= kMostLeaving) end_sending(leaving_.front());
  const int64_t bytes = bytes_of(storage);
  auto offloaded = stored_bytes_ + bytes <= backend_->capacity_bytes() ? backend_->send(storage) : nullptr;
  if (!offloaded) {
    backend_->lower_capacity(stored_bytes_);
    return false;
  }
  entries_.emplace(value, Entry{std::move(offloaded), bytes, storage});
  leaving_.push_back(value);
  to_prefetch_.insert(value);
  stored_bytes_ += bytes;
  transit_bytes_ += bytes;
  return true;
}

c10::Storage Offloads::end_transit(Entry& entry) {
  transit_bytes_ -= entry.bytes;
  return std::exchange(entry.on_device, {});
}

c10::Storage Offloads::end_sending(plan::ValueId value) {
  Entry& entry = entries_.at(value);
  std::erase(leaving_, value);
  c10::Storage original = end_transit(entry);
  if (!entry.offloaded->finish_sending()) {
    entry = {nullptr, entry.bytes, original};
    backend_->lower_capacity(0);
  }
  return original;
}

void Offloads::forget(plan::ValueId value) {
  auto node = entries_.extract(value);
  if (std::erase(leaving_, value) + std::erase(returning_, value) > 0) end_transit(node.mapped());
  to_prefetch_.erase(value);
  stored_bytes_ -= node.mapped().bytes;
}

int64_t Offloads::bytes_to_receive(plan::ValueId value) const {
  const Entry& entry = entries_.at(value);
  return entry.on_device ? 0 : entry.bytes;
}

void Offloads::start_fetching(plan::ValueId value) {
  const c10::Storage into = allocate_storage(entries_.at(value).bytes, device_);  // first: it may send others away
  Entry& entry = entries_.at(value);
  entry.offloaded->start_fetching(into);
  entry.on_device = into;
  transit_bytes_ += entry.bytes;
  returning_.push_back(value);
}

c10::Storage Offloads::receive(plan::ValueId value) {
  to_prefetch_.erase(value);
  if (std::ranges::find(leaving_, value) != leaving_.end()) return end_sending(value);
  Entry& entry = entries_.at(value);
  if (!entry.offloaded) return entry.on_device;
  if (!entry.on_device) start_fetching(value);
  std::erase(returning_, value);
  c10::Storage storage = end_transit(entry);
  entry.offloaded->finish_fetching();
  return storage;
}

void Offloads::prefetch(int64_t room_bytes, c10::function_ref<bool(plan::ValueId)> awaited) {
  while (!to_prefetch_.empty() && returning_.size() < kMostReturning) {
    const plan::ValueId value = *to_prefetch_.rbegin();
    const Entry& entry = entries_.at(value);
    const bool is_due = entry.offloaded && awaited(value);
    if (is_due && (entry.on_device || entry.bytes > room_bytes)) return;
    to_prefetch_.erase(value);
    if (!is_due) continue;
    room_bytes -= entry.bytes;
    try {
      start_fetching(value);
    } catch (const c10::OutOfMemoryError&) {
      return;
    }
  }
}

void Offloads::poll() {
  while (!leaving_.empty() && entries_.at(leaving_.front()).offloaded->is_sent()) end_sending(leaving_.front());
}

void Offloads::shed(int64_t bytes) {
  const int64_t level_bytes = transit_bytes_ - bytes;
  while (transit_bytes_ > level_bytes && !leaving_.empty()) end_sending(leaving_.front());
  for (; transit_bytes_ > level_bytes && !returning_.empty(); returning_.pop_back()) {
    Entry& entry = entries_.at(returning_.back());
    entry.offloaded->cancel_fetching();
    end_transit(entry);
  }
}

}  // namespace slimgrad::detail
