// What a scope has learned from its steps, and how a new step finds the one that it resembles.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "plan/planner.h"

namespace slimgrad::detail {

/// Hashes of a step up to and including one operator.
struct Signature {
  size_t structure = 0;  ///< Which operators, reading which values.
  size_t sizes = 0;      ///< That, their sizes, and whether gradients exist yet.
};

/// A finished step with measured baselines. Any thread may call it.
class CachedTrace {
 public:
  CachedTrace(std::vector<Signature> signatures, plan::Trace trace)
      : signatures(std::move(signatures)), trace(std::move(trace)) {}

  /// Plans on first use, and again for a goal that the last plan doesn't serve.
  std::shared_ptr<const plan::Plan> plan_for(const plan::Goal& goal);
  [[nodiscard]] bool has_plan_for(const plan::Goal& goal);

  const std::vector<Signature> signatures;
  const plan::Trace trace;

 private:
  [[nodiscard]] bool serves(const plan::Goal& goal) const;

  std::mutex mutex_;
  plan::Goal goal_;
  std::shared_ptr<const plan::Plan> plan_;
};

/// The last few kinds of step. Any thread may call it.
class PlanCache {
 public:
  /// Takes in a step. One with the same signature stays, with its plan, unless this one needed more memory.
  void add(std::vector<Signature> signatures, plan::Trace trace);

  /// The latest first.
  [[nodiscard]] std::vector<std::shared_ptr<CachedTrace>> traces() const;

 private:
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<CachedTrace>> traces_;
};

/// Narrows the cached traces down as the operators of a new step come in. Owned by a Step.
class PlanMatch {
 public:
  explicit PlanMatch(const PlanCache& cache) : candidates_(cache.traces()) {}

  /// Takes in the next operator of `trace`. `name` is told by its address. `gradient_flags` tells which of its inputs
  /// have a gradient already, since backward allocates the others'.
  void add_operator(const plan::Trace& trace, std::string_view name, size_t gradient_flags);

  /// Looks for the best match of the operators so far. Returns whether it, or its being exact, has changed.
  bool advance(const plan::Goal& goal);

  /// The plan of the best match. Null if no cached trace has these operators.
  [[nodiscard]] std::shared_ptr<const plan::Plan> plan_for(const plan::Goal& goal) const;
  /// Whether the best match has had the same sizes too, so far.
  [[nodiscard]] bool is_exact() const { return exact_; }
  /// The trace of a step that was just like this one from start to end, or null.
  [[nodiscard]] const plan::Trace* twin() const;

  [[nodiscard]] const std::vector<Signature>& signatures() const { return signatures_; }

 private:
  std::vector<Signature> signatures_;
  std::vector<std::shared_ptr<CachedTrace>> candidates_;
  std::shared_ptr<CachedTrace> best_;
  bool exact_ = false;
};

}  // namespace slimgrad::detail
