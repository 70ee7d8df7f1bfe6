// Memory over the course of a step, and how far it is above a budget.
#pragma once

#include <cstdint>
#include <vector>

namespace slimgrad::detail::plan {

/// Bytes above the budget (below it, if negative) at each moment of a step. Moments are grouped in blocks, so that a
/// range costs little where it is wholly above or below.
class OverBudgetCurve {
 public:
  explicit OverBudgetCurve(std::vector<int64_t> bytes_over);

  /// The sum of what is above the budget over all moments.
  [[nodiscard]] int64_t area() const { return area_; }
  [[nodiscard]] int64_t highest() const;

  /// What `add` would do to `area`.
  [[nodiscard]] int64_t area_change(int32_t begin, int32_t end, int64_t bytes) const;
  void add(int32_t begin, int32_t end, int64_t bytes);

  /// The moments and blocks looked at so far.
  [[nodiscard]] int64_t steps() const { return steps_; }

 private:
  static constexpr int32_t kBlockSize = 32;

  struct Block {
    int64_t added = 0;  ///< An offset that applies to all of its moments, and to `lowest` and `highest`.
    int64_t lowest = 0;
    int64_t highest = 0;
  };

  void summarize(int32_t block);

  std::vector<int64_t> moments_;
  std::vector<Block> blocks_;
  int64_t area_ = 0;
  mutable int64_t steps_ = 0;
};

}  // namespace slimgrad::detail::plan
