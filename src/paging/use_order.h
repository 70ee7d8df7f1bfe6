// Which tensors come next, going by the order in which they were used before.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <deque>
#include <map>

namespace slimgrad::detail {

/// Names a paged tensor. A weight's gradient is a new tensor in each step, and has the same name each time.
enum class TensorId : int64_t { kNone = 0 };

TensorId new_tensor_id();

inline TensorId gradient_id(TensorId weight) {
  return TensorId{-static_cast<int64_t>(weight)};
}

inline bool is_gradient(TensorId id) {
  return id < TensorId::kNone;
}

/// It remembers what followed each pair of tensors. One tensor wouldn't do, since forward, backward and the optimiser
/// pass the same weights in different orders. Its owner locks it.
class UseOrder {
 public:
  /// Returns false for a tensor that has only just been used, which says nothing new.
  bool note_use(TensorId id);

  /// Visits the tensors that are expected next, in order, until `visit` returns false.
  void for_each_expected(c10::function_ref<bool(TensorId)> visit) const;

 private:
  using Pair = std::pair<TensorId, TensorId>;

  std::map<Pair, TensorId> successors_;
  std::deque<TensorId> recent_;
  Pair last_{};
};

}  // namespace slimgrad::detail
