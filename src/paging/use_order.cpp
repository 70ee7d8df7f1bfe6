#include "paging/use_order.h"

#include <algorithm>
#include <atomic>

namespace slimgrad::detail {
namespace {

// An optimiser goes back and forth between a weight, its gradient and its state.
constexpr size_t kRecentUses = 4;
constexpr size_t kMostSuccessors = 65536;
constexpr int kMostExpected = 32;

}  // namespace

TensorId new_tensor_id() {
  static std::atomic<int64_t> last = 0;
  return TensorId{++last};
}

bool UseOrder::note_use(TensorId id) {
  if (std::ranges::find(recent_, id) != recent_.end()) return false;
  recent_.push_back(id);
  if (recent_.size() > kRecentUses) recent_.pop_front();
  if (successors_.size() >= kMostSuccessors) successors_.clear();
  successors_[last_] = id;
  last_ = {last_.second, id};
  return true;
}

void UseOrder::for_each_expected(c10::function_ref<bool(TensorId)> visit) const {
  Pair pair = last_;
  for (int count = 0; count < kMostExpected; ++count) {
    const auto found = successors_.find(pair);
    if (found == successors_.end() || !visit(found->second)) return;
    pair = {pair.second, found->second};
  }
}

}  // namespace slimgrad::detail
