#include "tape/live_storages.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kRecentBuffers = 32;
constexpr int kBuffersInTurn = 4;

}  // namespace

LiveStorages::LiveStorages(const ValueTable& values, std::weak_ptr<WriteListener> listener)
    : values_(values), listener_(std::move(listener)) {}

LiveStorages::~LiveStorages() {
  for (const Buffer& buffer : by_last_use_) unwatch_writes(*buffer.storage._unsafe_get_target(), listener_);
}

void LiveStorages::set(const c10::Storage& storage, plan::ValueId value) {
  c10::StorageImpl* const key = storage.unsafeGetStorageImpl();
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
  const Position buffer = found->second;
  positions_.erase(found);
  unwatch_writes(*storage, listener_);
  bytes_ -= buffer->bytes;
  if (next_in_turn_ == buffer) ++next_in_turn_;
  by_last_use_.erase(buffer);
}

plan::ValueId LiveStorages::find(const c10::StorageImpl* storage) const {
  const auto found = positions_.find(storage);
  return found == positions_.end() ? plan::kNone : found->second->value;
}

std::vector<c10::Storage> LiveStorages::storages() const {
  std::vector<c10::Storage> alive;
  for (const Buffer& buffer : by_last_use_) {
    if (auto storage = buffer.storage.lock()) alive.emplace_back(std::move(storage));
  }
  return alive;
}

void LiveStorages::touch(const c10::StorageImpl* storage) {
  const auto found = positions_.find(storage);
  if (found == positions_.end()) return;
  if (next_in_turn_ == found->second) ++next_in_turn_;
  by_last_use_.splice(by_last_use_.end(), by_last_use_, found->second);
}

bool LiveStorages::offer(Position buffer, c10::function_ref<bool(plan::ValueId)> take) {
  c10::StorageImpl* const storage = buffer->storage._unsafe_get_target();
  const size_t ours = values_[buffer->value].held.unsafeGetStorageImpl() == storage ? 1 : 0;
  if (buffer->storage.use_count() > ours || !take(buffer->value)) return false;
  remove(storage);
  return true;
}

void LiveStorages::collect(bool thorough, c10::function_ref<bool(plan::ValueId)> take) {
  const bool all = thorough || by_last_use_.size() <= kRecentBuffers;
  for (auto buffer = all ? by_last_use_.begin() : std::prev(by_last_use_.end(), kRecentBuffers);
       buffer != by_last_use_.end();) {
    offer(buffer++, take);
  }
  // A list of tensors goes all at once, so a find earns another look.
  for (int misses = 0; !all && misses < kBuffersInTurn && !by_last_use_.empty();) {
    if (next_in_turn_ == by_last_use_.end()) next_in_turn_ = by_last_use_.begin();
    if (!offer(next_in_turn_++, take)) ++misses;
  }
}

}  // namespace slimgrad::detail
