#include "plan/search.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace slimgrad::detail::plan {

bool Search::flip(ValueId value) {
  if (!model_->flip(value)) return false;
  flips_.push_back(value);
  return true;
}

void Search::adopt(const std::vector<Treatment>& treatments) {
  // Checkpoints are placed first, so that each eviction has only a short chain of ancestors to update.
  for (const bool evicting : {false, true}) {
    for (size_t i = model_->choices().size(); i-- > 0;) {
      const ValueId value = model_->choices()[i];
      const bool evicts = treatments[value] != Treatment::kHold;
      if (evicts == evicting && model_->is_evicted(value) != evicting && !is_exhausted()) flip(value);
    }
  }
}

void Search::fit(ValueId excluded) {
  ApproximateModel& model = *model_;
  using Offer = std::pair<double, ValueId>;
  const auto is_open = [&](ValueId value) {
    return value != excluded && !model.is_evicted(value) && model.is_read(value);
  };
  // An eviction that doesn't help at its turn may do so after others, hence the rounds.
  for (bool helped = true; helped && model.over_budget().area() > 0;) {
    helped = false;
    std::vector<Offer> first_offers;
    for (const ValueId value : model.choices()) {
      if (is_open(value)) first_offers.emplace_back(model.least_price(value), value);
    }
    work_ += std::ssize(model.choices()) / 16;
    std::priority_queue offers(std::greater<>(), std::move(first_offers));
    int put_back = 0;
    while (!offers.empty() && model.over_budget().area() > 0 && !is_exhausted()) {
      const ValueId value = offers.top().second;
      offers.pop();
      const auto change = is_open(value) ? model.price(value) : std::nullopt;
      if (!change || change->area >= 0) continue;
      // Every eviction raises the price of the others a little. Requeueing each for so small a change would be slow.
      const double tolerance = 1.02 + 0.02 * put_back;
      const double price = change->seconds / static_cast<double>(-change->area);
      if (!offers.empty() && price > tolerance * offers.top().first) {
        offers.emplace(price, value);
        ++put_back;
        continue;
      }
      helped = flip(value);
      put_back = 0;
      for (const ValueId neighbour : model.neighbours()) offers.emplace(model.least_price(neighbour), neighbour);
    }
  }
}

void Search::prune() {
  ApproximateModel& model = *model_;
  const auto saving = [&](ValueId value) {
    const auto change = model.is_evicted(value) && model.is_read(value) ? model.price(value) : std::nullopt;
    return change && change->area <= 0 ? -change->seconds : 0;
  };
  for (bool helped = true; helped;) {
    std::vector<std::pair<double, ValueId>> savings;
    for (const ValueId value : model.choices()) {
      const double seconds = is_exhausted() ? 0 : saving(value);
      if (seconds > 0) savings.emplace_back(seconds, value);
    }
    std::ranges::sort(savings, std::greater<>());
    helped = false;
    for (const auto& [seconds, value] : savings) {
      if (!is_exhausted() && saving(value) > 0) helped = flip(value);
    }
  }
}

bool Search::try_holding(size_t first_choice, int count) {
  ApproximateModel& model = *model_;
  const int64_t area = model.over_budget().area();
  const double seconds = model.seconds();
  flips_.clear();
  for (const ValueId value : model.choices().subspan(first_choice)) {
    if (model.is_evicted(value) && model.is_read(value) && flip(value) && --count == 0) break;
  }
  fit(model.choices()[first_choice]);
  if (model.over_budget().area() <= area) prune();

  constexpr double kRounding = 1e-9;
  if (model.over_budget().area() < area ||
      (model.over_budget().area() == area && model.seconds() < seconds * (1 - kRounding))) {
    return true;
  }
  for (; !flips_.empty(); flips_.pop_back()) model.flip(flips_.back());
  return false;
}

bool Search::improve() {
  const double seconds = model_->seconds();
  const std::span<const ValueId> choices = model_->choices();
  for (bool helped = true; helped;) {
    helped = false;
    for (const int count : {1, 4}) {
      for (size_t i = choices.size(); i-- > 0 && !is_exhausted();) {
        if (model_->is_evicted(choices[i]) && model_->is_read(choices[i]) && try_holding(i, count)) helped = true;
      }
    }
  }
  return model_->seconds() < seconds;
}

}  // namespace slimgrad::detail::plan
