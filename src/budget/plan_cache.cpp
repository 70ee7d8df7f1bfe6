#include "budget/plan_cache.h"

#include <c10/util/hash.h>
#include <slimgrad/bytes.h>

#include <algorithm>
#include <array>

#include "plan/simulator.h"

namespace slimgrad::detail {
namespace {

constexpr size_t kMostCachedTraces = 6;
constexpr int kMostRefutations = 2;
constexpr int64_t kStepsWithLowerAim = 1000;

constexpr std::array kBaselineFields{&plan::Baseline::forward_bytes, &plan::Baseline::waiting_bytes,
                                     &plan::Baseline::backward_bytes};

/// Whether a baseline is above that of `older` by more than noise.
bool has_grown(std::span<const plan::Baseline> baselines, const plan::Trace& older) {
  for (size_t op = 0; op < baselines.size(); ++op) {
    for (const auto field : kBaselineFields) {
      const int64_t before = older.ops[op].baseline.*field;
      if (baselines[op].*field > before + before / 32 + 64_KiB) return true;
    }
  }
  return false;
}

}  // namespace

void PlanMatch::add_operator(const plan::Trace& trace, std::string_view name, const TrainedInputs& inputs) {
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
  mix(next.sizes, next.structure + inputs.gradient_flags);
  mix(next.weights, inputs.weights);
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
    proof_.reset();
    refutations_ = 0;
  }
  return plan_;
}

std::shared_ptr<const CachedTrace::Proof> CachedTrace::proof_for(const plan::Goal& goal) {
  const std::scoped_lock lock(mutex_);
  return serves(goal) ? proof_ : nullptr;
}

// A measured step can evict in the middle of an operator, and has no margin, so it fits budgets that such a step
// doesn't.
bool CachedTrace::fits_by_baselines(const Proof& proof) const {
  if (goal_.budget_bytes == 0) return true;
  plan::Trace assumed = trace;
  for (size_t op = 0; op < assumed.ops.size(); ++op) {
    for (const auto field : kBaselineFields) {
      assumed.ops[op].baseline.*field = proof.baselines[op].*field + proof.margin_bytes;
    }
  }
  return plan::Simulator(assumed).run(goal_, plan_).peak_bytes <= goal_.budget_bytes;
}

void CachedTrace::set_proof(std::shared_ptr<const Proof> proof) {
  const std::scoped_lock lock(mutex_);
  if (proof && refutations_ < kMostRefutations && !fits_by_baselines(*proof)) refutations_ = kMostRefutations;
  proof_ = refutations_ < kMostRefutations ? std::move(proof) : nullptr;
}

void CachedTrace::refute_proof() {
  const std::scoped_lock lock(mutex_);
  proof_.reset();
  ++refutations_;
}

void PlanCache::add(const std::vector<Signature>& signatures, const plan::Trace& trace,
                    std::span<const plan::Baseline> measured, const std::vector<ModulePath>& modules,
                    int64_t peak_bytes) {
  const std::scoped_lock lock(mutex_);
  ++measured_steps_;
  const auto same = std::ranges::find_if(traces_, [&](const auto& cached) {
    return cached->signatures.size() == signatures.size() && cached->signatures.back().sizes == signatures.back().sizes;
  });
  std::shared_ptr<CachedTrace> cached;
  if (same != traces_.end()) {
    cached = *same;
    traces_.erase(same);
  }
  const plan::Backwards before = cached ? cached->trace.backwards : plan::Backwards();
  const bool retains_more =
      trace.backwards.repeat > before.repeat || trace.backwards.last_retains_graph > before.last_retains_graph;
  if (!cached || retains_more || has_grown(measured, cached->trace)) {
    plan::Trace merged = trace;
    if (before.repeat && !trace.backwards.repeat) merged.backwards = before;
    merged.backwards.last_retains_graph = trace.backwards.last_retains_graph || before.last_retains_graph;
    for (size_t op = 0; op < measured.size(); ++op) {
      for (const auto field : kBaselineFields) {
        merged.ops[op].baseline.*field =
            std::max(measured[op].*field, cached ? cached->trace.ops[op].baseline.*field : 0);
      }
    }
    cached = std::make_shared<CachedTrace>(signatures, std::move(merged), modules);
  }
  cached->last_peak_bytes = peak_bytes;
  traces_.push_front(std::move(cached));
  if (traces_.size() > kMostCachedTraces) traces_.pop_back();
}

void PlanCache::remember_aim(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  aim_bytes_ = bytes;
  steps_with_aim_ = kStepsWithLowerAim;
}

int64_t PlanCache::take_aim_bytes() {
  const std::scoped_lock lock(mutex_);
  return steps_with_aim_-- > 0 ? aim_bytes_ : 0;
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

void PlanMatch::give_up_if_worse_than_none(const plan::Goal& goal) {
  if (!exact_ || goal.kind != plan::Goal::Kind::kBudget || best_->last_peak_bytes > goal.budget_bytes) return;
  if (plan_for(goal)->peak_bytes <= goal.budget_bytes) return;
  candidates_.clear();
  best_ = nullptr;
  exact_ = false;
}

std::shared_ptr<const plan::Plan> PlanMatch::plan_for(const plan::Goal& goal) const {
  return best_ ? best_->plan_for(goal) : nullptr;
}

bool PlanMatch::has_same_modules() const {
  const size_t last = signatures_.size() - 1;
  return best_ && last < best_->signatures.size() && best_->signatures[last].structure == signatures_[last].structure &&
         best_->signatures[last].weights == signatures_[last].weights;
}

const plan::Trace* PlanMatch::twin() const {
  return exact_ && best_->signatures.size() == signatures_.size() ? &best_->trace : nullptr;
}

}  // namespace slimgrad::detail
