#include "scope/state.h"

#include "scope/step.h"
#include "tape/bandwidth.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kMostOvershoots = 64;
// Resident memory differs a little between steps that are alike.
constexpr int64_t kResidentNoiseBytes = 8_MiB;

}  // namespace

ScopeState::ScopeState(const ScopeOptions& options) : options_(options) {
  TORCH_CHECK_VALUE(!options.budget_bytes || !options.limit_bytes,
                    "slimgrad::Scope: give a budget or a limit, not both.");
  TORCH_CHECK_VALUE(options.budget_bytes.value_or(1) > 0 || options.budget_bytes == kMinBudget,
                    "slimgrad::Scope: a budget of ", *options.budget_bytes,
                    " bytes makes no sense. Give a positive number, such as 2_GiB, or kMinBudget.");
  TORCH_CHECK_VALUE(options.limit_bytes.value_or(1) > 0 || options.limit_bytes == kAutoLimit,
                    "slimgrad::Scope: a limit of ", *options.limit_bytes,
                    " bytes makes no sense. Give a positive number, such as 16_GiB, or kAutoLimit.");
  if (options.limit_bytes) limit_.emplace(options.limit_bytes == kAutoLimit ? std::nullopt : options.limit_bytes);
  if (options.offload) offload_backend_ = OffloadBackend::open(*options.offload);
  if (limit_) {
    paging_.emplace(options, *limit_);
  } else if (options.spill_folder) {
    std::ignore = Place(options.offload, options.spill_folder);  // only a limit uses it, but a mistake is still one
  }
  std::ignore = offload_on(at::kCPU);  // measures now what would otherwise take memory in the first step
}

plan::Offload ScopeState::offload_on(c10::Device device) const {
  if (!offload_backend_ || !offload_backend_->relieves(device)) return {};
  offload_backend_->recheck_capacity();
  const double seconds_per_byte = transfer_seconds_per_byte(*offload_backend_, device);
  return {seconds_per_byte, offload_backend_->capacity_bytes()};
}

plan::Goal ScopeState::goal_on(c10::Device device) {
  using enum plan::Goal::Kind;
  const plan::Offload offload = offload_on(device);
  if (evict_everything_) return {.kind = kLeast, .min_evicted_bytes = 0, .evict_everything = true, .offload = offload};
  if (limit_) {
    paging_->begin_step(device);
    const int64_t budget_bytes = budget_in_room(limit_->begin_step(device));
    return {.kind = kBudget, .budget_bytes = budget_bytes, .offload = offload, .evicts_cheap_values = true};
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

PlanCache& ScopeState::plans(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  return plans_[device];
}

std::shared_ptr<Step> ScopeState::running_step(std::optional<c10::Device> device) const {
  const std::scoped_lock lock(mutex_);
  const auto found = running_.find(current_thread());
  if (found == running_.end()) return nullptr;
  const auto begun = std::ranges::find(found->second, device.value_or(found->second.back().device), &BegunStep::device);
  return begun == found->second.end() ? nullptr : begun->step.lock();
}

void ScopeState::begin(const std::shared_ptr<Step>& step) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(running_, [](const auto& entry) {
    return std::ranges::all_of(entry.second, [](const BegunStep& begun) { return begun.step.expired(); });
  });
  if (!step->is_sibling()) last_begun_.clear();
  for (std::vector<BegunStep>* steps : {&running_[current_thread()], &last_begun_}) {
    std::erase_if(*steps, [&](const BegunStep& begun) { return begun.device == step->device(); });
    steps->push_back({step->device(), step, step.get()});
  }
  if (!pool_) pool_.emplace();
  pool_->note_step();
}

void ScopeState::end(const Step& step, const std::shared_ptr<const Report>& report) {
  std::unique_lock lock(mutex_);
  const bool is_latest = std::ranges::find(last_begun_, &step, &BegunStep::address) != last_begun_.end();
  lock.unlock();
  if (paging_ && is_latest) paging_->end_step(step.device());
  lock.lock();
  if (step.has_trained()) has_trained_ = true;
  // A stretch that saved nothing, such as logging in a scope that stays entered, doesn't hide the last real step.
  if (step.lifetime().has_saved() || last_report_->rows.empty()) last_report_ = report;
  if (const auto begun = std::ranges::find(last_begun_, &step, &BegunStep::address); begun != last_begun_.end()) {
    for (const BegunStep& sibling : last_begun_) {
      if (!sibling.report || !step.lifetime().has_saved()) continue;
      last_report_ = std::make_shared<const Report>(last_report_->joined_with(*sibling.report));
    }
    *begun = {step.device(), {}, nullptr, step.lifetime().has_saved() ? report : nullptr};
  }
  if (report->stats.peak_bytes < worst_.peak_bytes) return;
  worst_ = report->stats;
  if (paging_) paging_->add_statistics(worst_);
}

std::shared_ptr<const Report> ScopeState::last_report() const {
  std::unique_lock lock(mutex_);
  const std::vector<BegunStep> siblings = last_begun_;
  auto finished = last_report_;
  lock.unlock();  // a step's lock is always taken before this one
  std::optional<Report> joined;
  bool is_running = false;
  for (const BegunStep& begun : siblings) {
    const auto step = begun.step.lock();
    const bool counts = step && (step->lifetime().has_saved() || finished->rows.empty());
    is_running = is_running || counts;
    if (counts || begun.report) joined = joined.value_or(Report()).joined_with(counts ? step->report() : *begun.report);
  }
  return is_running ? std::make_shared<const Report>(*std::move(joined)) : finished;
}

ScopeStats ScopeState::last_stats() const {
  ScopeStats stats = last_report()->stats;
  if (paging_) paging_->add_statistics(stats);
  return stats;
}

ScopeStats ScopeState::worst_stats() const {
  const ScopeStats last = last_stats();
  const std::scoped_lock lock(mutex_);
  return last.peak_bytes > worst_.peak_bytes ? last : worst_;
}

void ScopeState::check_room_for_optimizer(c10::Device device, int64_t bytes, const std::string& name) {
  const auto step = running_step();
  if (!limit_ || !(has_trained_ || (step && step->has_trained()))) return;
  if (limit_->excess_with(device, bytes) == 0) return;
  trim_malloc();
  const int64_t over_bytes = limit_->excess_with(device, bytes);
  if (over_bytes == 0) return;
  const std::string message = c10::str(
      "slimgrad: ", limit_->name(), " is too small for ", name, ", whose step would run out of memory: its state and ",
      "temporaries take another ", format_bytes(bytes), ". Raise the limit by ",
      format_bytes(limit_->shortfall(device, bytes, 0)), ", or use an optimiser with less state.");
  if (options_.on_overflow == OnOverflow::kRaise) throw BudgetError(message, last_report()->stats.peak_bytes + bytes);
  if (!is_new_worst(over_bytes)) return;
  TORCH_WARN(message);
}

void ScopeState::note_overshoot(size_t signature, const Overshoot& overshoot) {
  const std::scoped_lock lock(mutex_);
  if (overshoots_.size() >= kMostOvershoots) overshoots_.erase(overshoots_.begin());
  overshoots_.insert_or_assign(signature, overshoot);
}

std::optional<ScopeState::Overshoot> ScopeState::overshoot_of(size_t signature) const {
  const std::scoped_lock lock(mutex_);
  const auto found = overshoots_.find(signature);
  return found == overshoots_.end() ? std::nullopt : std::optional(found->second);
}

bool ScopeState::is_new_worst(int64_t over_bytes) {
  const std::scoped_lock lock(mutex_);
  if (over_bytes <= warned_bytes_) return false;
  warned_bytes_ = over_bytes + (limit_ ? kResidentNoiseBytes : 0);
  return true;
}

}  // namespace slimgrad::detail
