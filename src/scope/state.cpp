#include "scope/state.h"

#include "memory/limit.h"
#include "scope/step.h"
#include "tape/bandwidth.h"

namespace slimgrad::detail {

ScopeState::ScopeState(const ScopeOptions& options) : options_(options) {
  TORCH_CHECK_VALUE(!options.budget_bytes || !options.limit_bytes,
                    "slimgrad::Scope: give a budget or a limit, not both.");
  TORCH_CHECK_VALUE(options.budget_bytes.value_or(1) > 0 || options.budget_bytes == kMinBudget,
                    "slimgrad::Scope: a budget of ", *options.budget_bytes,
                    " bytes makes no sense. Give a positive number, such as 2_GiB, or kMinBudget.");
  TORCH_CHECK_VALUE(options.limit_bytes.value_or(1) > 0 || options.limit_bytes == kAutoLimit,
                    "slimgrad::Scope: a limit of ", *options.limit_bytes,
                    " bytes makes no sense. Give a positive number, such as 16_GiB, or kAutoLimit.");
  if (!options.offload) return;
  offload_backend_ = OffloadBackend::open(*options.offload);
  std::ignore = offload_on(at::kCPU);  // measures now what would otherwise take memory in the first step
}

plan::Offload ScopeState::offload_on(c10::Device device) const {
  if (!offload_backend_ || !offload_backend_->relieves(device)) return {};
  offload_backend_->recheck_capacity();
  const double seconds_per_byte = transfer_seconds_per_byte(*offload_backend_, device);
  return {seconds_per_byte, offload_backend_->capacity_bytes()};
}

plan::Goal ScopeState::goal_on(c10::Device device) const {
  using enum plan::Goal::Kind;
  const plan::Offload offload = offload_on(device);
  if (evict_everything_) return {.kind = kLeast, .min_evicted_bytes = 0, .evict_everything = true, .offload = offload};
  if (options_.limit_bytes) {
    const auto limit = options_.limit_bytes == kAutoLimit ? std::nullopt : options_.limit_bytes;
    return {.kind = kBudget, .budget_bytes = budget_under_limit(device, limit), .offload = offload};
  }
  if (!options_.budget_bytes) return {.kind = kFree};
  if (options_.budget_bytes == kMinBudget) return {.kind = kLeast, .offload = offload};
  return {.kind = kBudget, .budget_bytes = *options_.budget_bytes, .offload = offload};
}

plan::Goal tighter(const plan::Goal& outer, const plan::Goal& inner) {
  using enum plan::Goal::Kind;
  if (inner.kind == kFree) return outer;
  plan::Goal goal = outer.kind == kLeast ? outer : inner;
  const auto [less, more] = std::minmax(outer.budget_bytes, inner.budget_bytes);
  goal.budget_bytes = less > 0 ? less : more;
  goal.offload = outer.offload == plan::Offload() ? inner.offload : outer.offload;
  return goal;
}

std::shared_ptr<Step> ScopeState::running_step() const {
  const std::scoped_lock lock(mutex_);
  const auto found = running_.find(current_thread());
  return found == running_.end() ? nullptr : found->second.lock();
}

void ScopeState::begin(const std::shared_ptr<Step>& step) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(running_, [](const auto& entry) { return entry.second.expired(); });
  running_[current_thread()] = last_begun_ = step;
  last_begun_address_ = step.get();
  if (!pool_) pool_.emplace();
  pool_->note_step();
}

void ScopeState::end(const Step& step, const std::shared_ptr<const Report>& report) {
  const std::scoped_lock lock(mutex_);
  if (&step == last_begun_address_) last_begun_.reset();
  // A stretch that saved nothing, such as logging in a scope that stays entered, doesn't hide the last real step.
  if (step.lifetime().has_saved() || last_report_->rows.empty()) last_report_ = report;
  if (report->stats.peak_bytes >= worst_.peak_bytes) worst_ = report->stats;
}

std::shared_ptr<const Report> ScopeState::last_report() const {
  std::unique_lock lock(mutex_);
  const auto step = last_begun_.lock();
  auto report = last_report_;
  lock.unlock();  // a step's lock is always taken before this one
  return step && (step->lifetime().has_saved() || report->rows.empty()) ? std::make_shared<const Report>(step->report())
                                                                        : report;
}

ScopeStats ScopeState::worst_stats() const {
  const ScopeStats last = last_report()->stats;
  const std::scoped_lock lock(mutex_);
  return last.peak_bytes > worst_.peak_bytes ? last : worst_;
}

void ScopeState::warn_over_budget(int64_t over_bytes) {
  if (has_warned_.exchange(true)) return;
  TORCH_WARN("slimgrad: the step went ", format_bytes(over_bytes),
             " over its budget, in backward, in code outside the scope or in a kernel's workspace. Its gradients "
             "are right. Later steps make room where they can; stats().over_budget_bytes tells whether they do. This "
             "warning is given once.");
}

}  // namespace slimgrad::detail
