// What a scope has learned from its steps, and how a new step finds the one that it resembles.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "budget/module_path.h"
#include "plan/planner.h"

namespace slimgrad::detail {

/// Hashes of a step up to and including one operator.
struct Signature {
  size_t structure = 0;  ///< Which operators, reading which values.
  size_t sizes = 0;      ///< That, their sizes, and whether gradients exist yet.
  size_t weights = 0;    ///< Which trained leaves they read, which tells apart modules that do the same.
};

/// What an operator's arguments say of the leaves that need gradients.
struct TrainedInputs {
  size_t gradient_flags =
      0;               ///< A bit for each input: whether it is a leaf with a `.grad`. Backward allocates the others'.
  size_t weights = 0;  ///< A hash of the identities of the leaves.
};

/// A finished step with measured baselines. Any thread may call it.
class CachedTrace {
 public:
  CachedTrace(std::vector<Signature> signatures, plan::Trace trace, std::vector<ModulePath> modules)
      : signatures(std::move(signatures)), trace(std::move(trace)), modules(std::move(modules)) {}

  /// Plans on first use, and again for a goal that the last plan doesn't serve.
  std::shared_ptr<const plan::Plan> plan_for(const plan::Goal& goal);
  [[nodiscard]] bool has_plan_for(const plan::Goal& goal);

  /// A measured step that followed the plan and stayed within its budget.
  struct Proof {
    int64_t peak_bytes;
    std::vector<plan::Baseline> baselines;
    int64_t margin_bytes;  ///< What a step that relies on them adds to each baseline.
  };
  /// Null if there is none for the plan of `goal`.
  [[nodiscard]] std::shared_ptr<const Proof> proof_for(const plan::Goal& goal);
  /// It is accepted only if a step that goes by its baselines alone would fit too.
  void set_proof(std::shared_ptr<const Proof> proof);
  /// A step that relied on the proof went over its budget. If that happens again, the plan gets no further proof.
  void refute_proof();

  const std::vector<Signature> signatures;
  const plan::Trace trace;
  const std::vector<ModulePath> modules;     ///< By operator.
  std::atomic<int64_t> last_peak_bytes = 0;  ///< Of the latest such step.

 private:
  [[nodiscard]] bool serves(const plan::Goal& goal) const;
  [[nodiscard]] bool fits_by_baselines(const Proof& proof) const;

  std::mutex mutex_;
  plan::Goal goal_;
  std::shared_ptr<const plan::Plan> plan_;
  std::shared_ptr<const Proof> proof_;
  int refutations_ = 0;
};

/// The last few kinds of step on one device. Any thread may call it.
class PlanCache {
 public:
  /// Takes in a step. One with the same signature stays, with its plan, unless this one needed more memory.
  void add(const std::vector<Signature>& signatures, const plan::Trace& trace, std::span<const plan::Baseline> measured,
           const std::vector<ModulePath>& modules, int64_t peak_bytes);
  /// How often that has been called.
  [[nodiscard]] int64_t measured_steps() const { return measured_steps_; }

  /// A step ran out of memory within its budget, and then finished in `bytes`. The next steps aim no higher, but not
  /// for ever, since the cause may pass.
  void remember_aim(int64_t bytes);
  /// For a step that begins now. 0 if there is none.
  int64_t take_aim_bytes();

  /// The latest first.
  [[nodiscard]] std::vector<std::shared_ptr<CachedTrace>> traces() const;

 private:
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<CachedTrace>> traces_;
  std::atomic<int64_t> measured_steps_ = 0;
  int64_t aim_bytes_ = 0;
  int64_t steps_with_aim_ = 0;
};

/// Narrows the cached traces down as the operators of a new step come in. Owned by a Step.
class PlanMatch {
 public:
  explicit PlanMatch(const PlanCache& cache) : candidates_(cache.traces()) {}

  /// Takes in the next operator of `trace`. `name` is told by its address.
  void add_operator(const plan::Trace& trace, std::string_view name, const TrainedInputs& inputs);

  /// Looks for the best match of the operators so far. Returns whether it, or its being exact, has changed.
  bool advance(const plan::Goal& goal);

  /// Measured baselines are a little cautious, so a plan may fail a budget that the step itself has just met. Then this
  /// gives up the match for good, and the step runs as a first one again.
  void give_up_if_worse_than_none(const plan::Goal& goal);

  /// The plan of the best match. Null if no cached trace has these operators.
  [[nodiscard]] std::shared_ptr<const plan::Plan> plan_for(const plan::Goal& goal) const;
  [[nodiscard]] const std::shared_ptr<CachedTrace>& best() const { return best_; }
  /// Whether the best match has read the same weights so far, so that its modules are this step's.
  [[nodiscard]] bool has_same_modules() const;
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
