#include "budget/plan_cache.h"

#include <c10/util/hash.h>
#include <slimgrad/bytes.h>

#include <algorithm>

namespace slimgrad::detail {
namespace {

constexpr size_t kMostCachedTraces = 6;

/// Raises `trace`'s baselines to `older`'s, and says whether one was higher by more than noise.
bool merge_baselines(plan::Trace& trace, const plan::Trace& older) {
  bool grew = false;
  for (size_t op = 0; op < trace.ops.size(); ++op) {
    for (const auto field :
         {&plan::Baseline::forward_bytes, &plan::Baseline::waiting_bytes, &plan::Baseline::backward_bytes}) {
      int64_t& now = trace.ops[op].baseline.*field;
      const int64_t before = older.ops[op].baseline.*field;
      grew = grew || now > before + before / 32 + 64_KiB;
      now = std::max(now, before);
    }
  }
  return grew;
}

}  // namespace

void PlanMatch::add_operator(const plan::Trace& trace, std::string_view name, size_t gradient_flags) {
  const size_t op = signatures_.size();
  const auto mix = [](size_t& hash, auto value) {
    hash = c10::hash_combine(hash * 0x9e3779b97f4a7c15U, static_cast<size_t>(value));
  };
  Signature next = signatures_.empty() ? Signature() : signatures_.back();
  mix(next.structure, reinterpret_cast<uintptr_t>(name.data()));
  for (const plan::ValueId input : trace.ops[op].inputs) mix(next.structure, input);
  for (const plan::ValueId output : trace.ops[op].outputs) {
    mix(next.structure, output);
    mix(next.sizes, trace.values[output].bytes);
  }
  mix(next.sizes, next.structure + gradient_flags);
  signatures_.push_back(next);
}

bool CachedTrace::serves(const plan::Goal& goal) const {
  // A limit gives a slightly different budget at every step.
  plan::Goal lowered = goal;
  if (goal.budget_bytes > goal_.budget_bytes && goal.budget_bytes - goal_.budget_bytes <= goal.budget_bytes / 16) {
    lowered.budget_bytes = goal_.budget_bytes;
  }
  return plan_ && lowered == goal_;
}

bool CachedTrace::has_plan_for(const plan::Goal& goal) {
  const std::scoped_lock lock(mutex_);
  return serves(goal);
}

std::shared_ptr<const plan::Plan> CachedTrace::plan_for(const plan::Goal& goal) {
  const std::scoped_lock lock(mutex_);
  if (!serves(goal)) {
    plan_ = std::make_shared<const plan::Plan>(plan::make_plan(trace, goal));
    goal_ = goal;
  }
  return plan_;
}

void PlanCache::add(std::vector<Signature> signatures, plan::Trace trace) {
  const std::scoped_lock lock(mutex_);
  const auto same = std::ranges::find_if(traces_, [&](const auto& cached) {
    return cached->signatures.size() == signatures.size() && cached->signatures.back().sizes == signatures.back().sizes;
  });
  std::shared_ptr<CachedTrace> cached;
  if (same != traces_.end()) {
    if (!merge_baselines(trace, (*same)->trace)) cached = *same;
    traces_.erase(same);
  }
  traces_.push_front(cached ? cached : std::make_shared<CachedTrace>(std::move(signatures), std::move(trace)));
  if (traces_.size() > kMostCachedTraces) traces_.pop_back();
}

std::vector<std::shared_ptr<CachedTrace>> PlanCache::traces() const {
  const std::scoped_lock lock(mutex_);
  return {traces_.begin(), traces_.end()};
}

bool PlanMatch::advance(const plan::Goal& goal) {
  const size_t last = signatures_.size() - 1;
  const auto fits = [&](const auto& cached) {
    return last < cached->signatures.size() && cached->signatures[last].structure == signatures_[last].structure;
  };
  const auto is_exact = [&](const auto& cached) { return cached->signatures[last].sizes == signatures_[last].sizes; };
  if (best_ && fits(best_) && is_exact(best_) == exact_) return false;

  std::erase_if(candidates_, std::not_fn(fits));
  auto found = std::ranges::find_if(candidates_, is_exact);
  exact_ = found != candidates_.end();
  // Batches of ever new lengths share a plan, and don't each pay for one.
  if (!exact_)
    found = std::ranges::find_if(candidates_, [&](const auto& cached) { return cached->has_plan_for(goal); });
  if (found == candidates_.end()) found = candidates_.begin();
  const bool had_match = best_ != nullptr;
  best_ = candidates_.empty() ? nullptr : *found;
  return had_match || best_;
}

std::shared_ptr<const plan::Plan> PlanMatch::plan_for(const plan::Goal& goal) const {
  return best_ ? best_->plan_for(goal) : nullptr;
}

const plan::Trace* PlanMatch::twin() const {
  return exact_ && best_->signatures.size() == signatures_.size() ? &best_->trace : nullptr;
}

}  // namespace slimgrad::detail
