#include "tape/live_storages.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kRecentStorages = 32;
constexpr int kStoragesInTurn = 4;

}  // namespace

LiveStorages::LiveStorages(const ValueTable& values, std::weak_ptr<WriteListener> listener)
    : values_(values), listener_(std::move(listener)) {}

LiveStorages::~LiveStorages() {
  for (const Entry& entry : by_last_use_) unwatch_writes(*storage_of(entry.storage), listener_);
}

void LiveStorages::set(const c10::Storage& storage, plan::ValueId value) {
  c10::StorageImpl* const key = storage_of(storage);
  if (const auto found = positions_.find(key); found != positions_.end()) {
    found->second->value = value;
    return;
  }
  watch_writes(*key, listener_);
  positions_.emplace(key,
                     by_last_use_.insert(by_last_use_.end(), {storage.getWeakStorageImpl(), value, bytes_of(storage)}));
  bytes_ += bytes_of(storage);
}

void LiveStorages::remove(c10::StorageImpl* storage) {
  const auto found = positions_.find(storage);
  if (found == positions_.end()) return;
  const Position entry = found->second;
  positions_.erase(found);
  unwatch_writes(*storage, listener_);
  bytes_ -= entry->bytes;
  if (next_in_turn_ == entry) ++next_in_turn_;
  by_last_use_.erase(entry);
}

plan::ValueId LiveStorages::find(const c10::StorageImpl* storage) const {
  const auto found = positions_.find(storage);
  return found == positions_.end() ? plan::kNone : found->second->value;
}

std::vector<c10::Storage> LiveStorages::alive() const {
  std::vector<c10::Storage> alive;
  for (const Entry& entry : by_last_use_) {
    if (auto storage = entry.storage.lock()) alive.emplace_back(std::move(storage));
  }
  return alive;
}

void LiveStorages::touch(const c10::StorageImpl* storage) {
  const auto found = positions_.find(storage);
  if (found == positions_.end()) return;
  if (next_in_turn_ == found->second) ++next_in_turn_;
  by_last_use_.splice(by_last_use_.end(), by_last_use_, found->second);
}

bool LiveStorages::offer(Position entry, c10::function_ref<bool(plan::ValueId)> take) {
  c10::StorageImpl* const storage = storage_of(entry->storage);
  const size_t ours = storage_of(values_[entry->value].held) == storage ? 1 : 0;
  if (entry->storage.use_count() > ours || !take(entry->value)) return false;
  remove(storage);
  return true;
}

void LiveStorages::collect(bool thorough, c10::function_ref<bool(plan::ValueId)> take) {
  const bool all = thorough || by_last_use_.size() <= kRecentStorages;
  for (auto entry = all ? by_last_use_.begin() : std::prev(by_last_use_.end(), kRecentStorages);
       entry != by_last_use_.end();) {
    offer(entry++, take);
  }
  // Programs often free a list of tensors at once, so only the storages that are still held count towards the limit.
  for (int misses = 0; !all && misses < kStoragesInTurn && !by_last_use_.empty();) {
    if (next_in_turn_ == by_last_use_.end()) next_in_turn_ = by_last_use_.begin();
    if (!offer(next_in_turn_++, take)) ++misses;
  }
}

}  // namespace slimgrad::detail
