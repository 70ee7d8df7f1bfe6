#include "scope/overflow.h"

#include "scope/state.h"

namespace slimgrad::detail {
namespace {

// How far a forward may go into the slack that a limit keeps free, before it is stopped.
constexpr int64_t kGraceBytes = 32_MiB;
// Libraries that load in the first step are what the slack is for, so the budget doesn't pay for them again.
constexpr int64_t kExpectedGrowthBytes = 16_MiB;
// Trimming malloc's heap is slow, so it waits until the room has shrunk by this much.
constexpr int64_t kTrimmedBytes = 4_MiB;
constexpr double kSpareShareOfPeak = 1.0 / 16;

int64_t offload_capacity_of(const ScopeState& scope) {
  return scope.offload_backend() ? scope.offload_backend()->capacity_bytes() : 0;
}

}  // namespace

void Overflow::add_scope(const std::shared_ptr<ScopeState>& scope, int64_t budget_bytes) {
  if (budget_bytes == 0) return;
  if (scope_) {
    others_budget_bytes_ = std::min(others_budget_bytes_, std::max(budget_bytes, first_budget_bytes_));
    if (budget_bytes >= first_budget_bytes_) return;
  }
  scope_ = scope;
  first_budget_bytes_ = budget_bytes;
  has_limit_ = scope->limit() != nullptr && scope->limit()->applies_on(device_);
  if (!has_limit_) return;
  const int64_t room_bytes = scope->limit()->room_at_step_start() + memory_.live_bytes();
  first_deficit_bytes_ = std::max<int64_t>(-room_bytes, 0);
  most_room_bytes_ = 0;
  set_room(room_bytes);
  room_after_trim_bytes_ = room_bytes;
}

const ScopeOptions& Overflow::options() const {
  return scope_->options();
}

void Overflow::set_room(int64_t bytes) {
  room_bytes_ = bytes + first_deficit_bytes_;
  most_room_bytes_ = std::max(most_room_bytes_, room_bytes_);
}

int64_t Overflow::measure_budget() {
  const auto measure = [&] { return scope_->limit()->measure_room(device_) + memory_.live_bytes(); };
  int64_t room_bytes = measure();
  room_after_trim_bytes_ = std::max(room_after_trim_bytes_, room_bytes);  // a ceiling trims the heap too
  // Small tensors that were evicted are still resident, and would cause more evictions.
  const bool is_tight = memory_.peak_bytes() > room_bytes / 2;
  if (device_.is_cpu() && is_tight && room_bytes < room_after_trim_bytes_ - kTrimmedBytes) {
    trim_malloc();
    room_after_trim_bytes_ = room_bytes = measure();
  }
  set_room(room_bytes);
  const int64_t forgiven_bytes = device_.is_cpu() ? kExpectedGrowthBytes : 0;
  const int64_t budget_bytes =
      std::clamp(first_budget_bytes_, budget_in_room(room_bytes), budget_in_room(room_bytes + forgiven_bytes));
  return std::min(budget_bytes, others_budget_bytes_);
}

bool Overflow::must_stop(int64_t bytes) const {
  return has_limit_ && device_.is_cpu() && raises() && memory_.live_bytes() + bytes > room_bytes_ + kGraceBytes;
}

BudgetError Overflow::error_for(const OverLimit& over, const std::string& place) const {
  return make_error(c10::str("Forward was stopped at ", place, ", where it would have held ", format_bytes(over.bytes),
                             ", and the rest of it may need more"),
                    over.bytes, 0);
}

int64_t Overflow::measure_over_bytes() {
  if (!scope_) return 0;
  if (has_limit_ && device_.is_cpu()) {
    over_bytes_ = std::max(over_bytes_, scope_->limit()->take_excess_bytes());
  } else {
    over_bytes_ = std::max<int64_t>(memory_.peak_bytes() - (has_limit_ ? most_room_bytes_ : first_budget_bytes_), 0);
  }
  return over_bytes_;
}

std::optional<BudgetError> Overflow::check_limit() {
  if (!has_limit_ || !raises()) return std::nullopt;
  if (over_bytes_ > 0) {
    return make_error("In forward the process went " + format_bytes(over_bytes_) + " over it", memory_.peak_bytes(),
                      over_bytes_);
  }
  if (const int64_t bytes = scope_->limit()->take_repeated_excess_bytes(); bytes > 0) {
    return make_error(
        "After each of the last two steps, as in an optimiser's step, the process went over it by up to " +
            format_bytes(bytes),
        memory_.peak_bytes(), bytes);
  }
  return std::nullopt;
}

std::optional<BudgetError> Overflow::check_known(const PlanMatch& match, const plan::Goal& goal) const {
  const plan::Trace* const twin = match.twin();
  const auto last = twin != nullptr ? scope_->overshoot_of(match.signatures().back().sizes) : std::nullopt;
  if (!last || first_budget_bytes_ >= last->budget_bytes + last->over_bytes) return std::nullopt;
  const bool is_planned_anew = !last->had_plan || offload_capacity_of(*scope_) > last->offload_capacity_bytes;
  if (is_planned_anew && match.plan_for(goal)->peak_bytes <= goal.budget_bytes) return std::nullopt;
  return make_error("The last step like this one went " + format_bytes(last->over_bytes) + " over it",
                    std::max(last->peak_bytes, plan::least_first_budget(*twin, goal)), last->over_bytes);
}

BudgetError Overflow::make_error(const std::string& reason, int64_t peak_bytes, int64_t over_bytes) const {
  const auto with_spare = [](int64_t bytes) {
    return parse_bytes(format_bytes(bytes + static_cast<int64_t>(kSpareShareOfPeak * static_cast<double>(bytes)) + 1));
  };
  const int64_t needed_bytes = with_spare(peak_bytes);
  const Limit* const limit = scope_->limit();
  const std::string advice =
      limit != nullptr
          ? "limit by " + format_bytes(std::max(with_spare(over_bytes),
                                                limit->shortfall(device_, needed_bytes, memory_.live_bytes())))
          : "budget to " + format_bytes(needed_bytes);
  return {c10::str("slimgrad: ", limit != nullptr ? limit->name() : "a budget of " + format_bytes(first_budget_bytes_),
                   " is too small, so the step would run out of memory. ", reason, ". Raise the ", advice,
                   ", lower the batch size, or set on_overflow to warn."),
          needed_bytes};
}

int64_t Overflow::end_backward(const PlanMatch& match) {
  // A step that wasn't measured throughout may only have missed something, so the next one gets its chance.
  if (measure_over_bytes() > 0 && !memory_.has_assumed()) {
    scope_->note_overshoot(match.signatures().back().sizes, {first_budget_bytes_, memory_.peak_bytes(), over_bytes_,
                                                             match.twin() != nullptr, offload_capacity_of(*scope_)});
  }
  return has_limit_ ? scope_->limit()->end_backward() : 0;
}

void Overflow::end_step() const {
  if (has_limit_) scope_->limit()->end_step();
}

void Overflow::warn(int64_t over_bytes, int64_t over_between_steps_bytes) const {
  if (!scope_->is_new_worst(std::max(over_bytes, over_between_steps_bytes))) return;
  if (over_bytes < over_between_steps_bytes) {
    TORCH_WARN("slimgrad: between two steps, the process went ", format_bytes(over_between_steps_bytes),
               " over its limit. No scope makes that code smaller.",
               raises() ? " If it happens twice in a row, the next forward raises BudgetError." : "");
    return;
  }
  TORCH_WARN("slimgrad: the step went ", format_bytes(over_bytes), " over its ", has_limit_ ? "limit" : "budget",
             raises() ? ", in backward, in code outside the scope or in a kernel's workspace. Its gradients are right. "
                        "A later step like it makes room if it can, and otherwise raises BudgetError."
                      : ". Its gradients are right, and only a worse step warns again.");
}

}  // namespace slimgrad::detail
