// Looking for the cheapest evictions that bring a sketch within its budget.
#pragma once

#include <vector>

#include "plan/approximate_model.h"

namespace slimgrad::detail::plan {

/// Each call stops early once the sketch has done `most_work` in all.
class Search {
 public:
  Search(ApproximateModel& sketch, int64_t most_work) : model_(&sketch), most_work_(most_work) {}

  /// Makes the sketch's evictions those of `evict`, as far as they are allowed.
  void adopt(const std::vector<bool>& evict);

  /// Evicts by the least time for the excess removed, until none is left or nothing helps.
  void fit(ValueId barred = kNone);

  /// Holds again what there is room for, by the most time saved first.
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
