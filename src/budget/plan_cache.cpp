#include "budget/plan_cache.h"

#include <c10/util/hash.h>
#include <slimgrad/bytes.h>

#include <algorithm>

namespace slimgrad::detail {
namespace {

constexpr size_t kMostLessons = 6;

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

Signature Signature::with(const plan::Trace& trace, plan::OpId op, std::string_view name, size_t gradient_flags) const {
  const auto mix = [](size_t& hash, auto value) {
    hash = c10::hash_combine(hash * 0x9e3779b97f4a7c15U, static_cast<size_t>(value));
  };
  Signature next = *this;
  mix(next.structure, reinterpret_cast<uintptr_t>(name.data()));
  for (const plan::ValueId input : trace.ops[op].inputs) mix(next.structure, input);
  for (const plan::ValueId output : trace.ops[op].outputs) {
    mix(next.structure, output);
    mix(next.sizes, trace.values[output].bytes);
  }
  mix(next.sizes, next.structure + gradient_flags);
  return next;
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

void PlanCache::learn(std::vector<Signature> signatures, plan::Trace trace) {
  const std::scoped_lock lock(mutex_);
  const auto same = std::ranges::find_if(lessons_, [&](const auto& lesson) {
    return lesson->signatures.size() == signatures.size() && lesson->signatures.back().sizes == signatures.back().sizes;
  });
  std::shared_ptr<CachedTrace> lesson;
  if (same != lessons_.end()) {
    if (!merge_baselines(trace, (*same)->trace)) lesson = *same;
    lessons_.erase(same);
  }
  lessons_.push_front(lesson ? lesson : std::make_shared<CachedTrace>(std::move(signatures), std::move(trace)));
  if (lessons_.size() > kMostLessons) lessons_.pop_back();
}

std::vector<std::shared_ptr<CachedTrace>> PlanCache::lessons() const {
  const std::scoped_lock lock(mutex_);
  return {lessons_.begin(), lessons_.end()};
}

bool PlanMatch::advance(const std::vector<Signature>& so_far, const plan::Goal& goal) {
  const size_t last = so_far.size() - 1;
  const auto fits = [&](const auto& lesson) {
    return last < lesson->signatures.size() && lesson->signatures[last].structure == so_far[last].structure;
  };
  const auto is_exact = [&](const auto& lesson) { return lesson->signatures[last].sizes == so_far[last].sizes; };
  if (best_ && fits(best_) && is_exact(best_) == exact_) return false;

  std::erase_if(candidates_, std::not_fn(fits));
  auto found = std::ranges::find_if(candidates_, is_exact);
  exact_ = found != candidates_.end();
  // Batches of ever new lengths share a plan, and don't each pay for one.
  if (!exact_)
    found = std::ranges::find_if(candidates_, [&](const auto& lesson) { return lesson->has_plan_for(goal); });
  if (found == candidates_.end()) found = candidates_.begin();
  const bool had_lesson = best_ != nullptr;
  best_ = candidates_.empty() ? nullptr : *found;
  return had_lesson || best_;
}

}  // namespace slimgrad::detail
