// Looking for the cheapest evictions that bring an ApproximateModel within its budget.
#pragma once

#include <vector>

#include "plan/approximate_model.h"

namespace slimgrad::detail::plan {

/// Each call stops early once the model has done `most_work` in all.
class Search {
 public:
  Search(ApproximateModel& model, int64_t most_work) : model_(&model), most_work_(most_work) {}

  /// Makes the model hold and evict what `treatments` does, as far as that is allowed.
  void adopt(const std::vector<Treatment>& treatments);

  /// Evicts the values that add the least time for the over-budget area that they remove, until the model fits or no
  /// eviction helps. It never evicts `excluded`.
  void fit(ValueId excluded = kNone);

  /// Undoes the evictions that the budget doesn't need, the slowest first.
  void prune();

  /// Holds a few evicted values, fits and prunes, and keeps the result if it is better, until that stops happening.
  /// Returns whether anything changed.
  bool improve();

  [[nodiscard]] int64_t work() const { return model_->work() + work_; }

 private:
  [[nodiscard]] bool is_exhausted() const { return work() >= most_work_; }
  bool flip(ValueId value);
  bool try_holding(size_t first_choice, int count);

  ApproximateModel* model_;
  int64_t most_work_;
  int64_t work_ = 0;
  std::vector<ValueId> flips_;
};

}  // namespace slimgrad::detail::plan
