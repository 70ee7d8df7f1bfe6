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

  /// One operator further. `name` is told by its address.
  [[nodiscard]] Signature with(const plan::Trace& trace, plan::OpId op, std::string_view name,
                               size_t gradient_flags) const;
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
  void learn(std::vector<Signature> signatures, plan::Trace trace);

  /// The latest first.
  [[nodiscard]] std::vector<std::shared_ptr<CachedTrace>> lessons() const;

 private:
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<CachedTrace>> lessons_;
};

/// Narrows the lessons down as the operators of a new step come in.
class PlanMatch {
 public:
  explicit PlanMatch(const PlanCache& history) : candidates_(history.lessons()) {}

  /// Returns whether the best lesson, or its being exact, has changed.
  bool advance(const std::vector<Signature>& so_far, const plan::Goal& goal);

  /// Null if no lesson has these operators.
  [[nodiscard]] CachedTrace* lesson() const { return best_.get(); }
  [[nodiscard]] bool is_exact() const { return exact_; }

 private:
  std::vector<std::shared_ptr<CachedTrace>> candidates_;
  std::shared_ptr<CachedTrace> best_;
  bool exact_ = false;
};

}  // namespace slimgrad::detail
