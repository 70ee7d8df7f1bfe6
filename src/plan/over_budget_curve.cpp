#include "plan/over_budget_curve.h"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>

namespace slimgrad::detail::plan {

OverBudgetCurve::OverBudgetCurve(std::vector<int64_t> bytes_over)
    : moments_(std::move(bytes_over)), blocks_((moments_.size() + kBlockSize - 1) / kBlockSize) {
  for (const int64_t bytes : moments_) area_ += std::max<int64_t>(bytes, 0);
  for (int32_t block = 0; block < std::ssize(blocks_); ++block) summarize(block);
}

int64_t OverBudgetCurve::highest() const {
  int64_t highest = std::numeric_limits<int64_t>::min();
  for (const Block& block : blocks_) highest = std::max(highest, block.highest + block.added);
  return highest;
}

int64_t OverBudgetCurve::area_change(int32_t begin, int32_t end, int64_t bytes) const {
  int64_t change = 0;
  while (begin < end) {
    const Block& block = blocks_[begin / kBlockSize];
    const int32_t stop = std::min(end, (begin / kBlockSize + 1) * kBlockSize);
    ++steps_;
    if (block.lowest + block.added + std::min<int64_t>(bytes, 0) >= 0) {
      change += bytes * (stop - begin);
    } else if (block.highest + block.added + std::max<int64_t>(bytes, 0) > 0) {
      steps_ += stop - begin;
      for (int32_t moment = begin; moment < stop; ++moment) {
        const int64_t before = moments_[moment] + block.added;
        change += std::max<int64_t>(before + bytes, 0) - std::max<int64_t>(before, 0);
      }
    }
    begin = stop;
  }
  return change;
}

void OverBudgetCurve::add(int32_t begin, int32_t end, int64_t bytes) {
  area_ += area_change(begin, end, bytes);
  while (begin < end) {
    const int32_t block = begin / kBlockSize;
    const int32_t stop = std::min(end, (block + 1) * kBlockSize);
    ++steps_;
    if (stop - begin == kBlockSize) {
      blocks_[block].added += bytes;
    } else {
      for (int32_t moment = begin; moment < stop; ++moment) moments_[moment] += bytes;
      summarize(block);
    }
    begin = stop;
  }
}

void OverBudgetCurve::summarize(int32_t block) {
  const auto rest = std::span(moments_).subspan(static_cast<size_t>(block) * kBlockSize);
  const auto [lowest, highest] = std::ranges::minmax(rest.first(std::min<size_t>(kBlockSize, rest.size())));
  blocks_[block].lowest = lowest;
  blocks_[block].highest = highest;
  steps_ += kBlockSize;
}

}  // namespace slimgrad::detail::plan
