// Storages that a program allocates empty and then fills piece by piece, as in `out[:, :n] = a; out[:, n:] = b`.
#pragma once

#include <unordered_map>
#include <vector>

#include "plan/trace.h"
#include "torch/view.h"

namespace slimgrad::detail {

/// Part of a Tape. Such a storage can be replayed and checked only once no uninitialised byte is left.
class PartialFills {
 public:
  /// An operator has made `after` by filling `piece` of the uninitialised `before`. Returns whether that completes it.
  bool add(plan::ValueId before, plan::ValueId after, const at::Tensor& piece);

  /// Whether `value` is filled in part. It is forgotten.
  bool take(plan::ValueId value) { return pieces_.erase(value) > 0; }
  [[nodiscard]] bool empty() const { return pieces_.empty(); }

 private:
  struct Pieces {
    std::vector<View> views;
    int64_t bytes = 0;
  };

  std::unordered_map<plan::ValueId, Pieces> pieces_;
};

}  // namespace slimgrad::detail
