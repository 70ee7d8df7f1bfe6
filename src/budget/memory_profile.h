// The memory around each operator that no eviction can free: measured as the step goes, and estimated for what is
// still to come.
//
// Note [Steps that are not measured]
// On an accelerator, measuring takes several readings of the allocator for each kernel, which is longer than many
// kernels run. So a step that repeats a measured one takes its baselines from that step, and the evictor decides as it
// does in a forecast. The allocator is read only now and then, and if it shows more than was assumed, the rest of the
// step is measured. So it is if code between forward and backward needs more room than it did. Without a goal nothing
// depends on the baselines, and a step with the same operators will do.
#pragma once

#include "budget/backward_estimator.h"
#include "budget/tiled_estimate.h"
#include "memory/meter.h"
#include "tape/tape.h"
#include "torch/graph.h"

namespace slimgrad::detail {

/// Owned by a Step.
class MemoryProfile {
 public:
  explicit MemoryProfile(c10::Device device);

  /// Null once the step is over.
  [[nodiscard]] Meter* meter() const { return meter_.get(); }
  void stop() { meter_ = nullptr; }
  [[nodiscard]] int64_t live_bytes() const { return meter_ ? meter_->live_bytes() : 0; }
  [[nodiscard]] int64_t peak_bytes() const { return peak_bytes_; }

  /// What a step that isn't measured goes by. See Note [Steps that are not measured].
  struct Precedent {
    /// Both are null for a step without a goal.
    std::shared_ptr<const plan::Trace> trace;
    std::shared_ptr<const std::vector<plan::Baseline>> baselines;
    int64_t peak_bytes = 0;
    int64_t margin_bytes = 0;     ///< Added to each baseline, since an allocator doesn't round the same way twice.
    int64_t tolerance_bytes = 0;  ///< By how much a reading may be above what was assumed.
  };
  /// Without a precedent, the step is measured from here on.
  void follow(std::optional<Precedent> precedent);
  [[nodiscard]] bool is_assumed() const { return precedent_.has_value(); }
  [[nodiscard]] bool has_assumed() const { return has_assumed_; }
  /// With a precedent: the step has come to the forward of the next operator, or to the backward of `op`.
  void assume_forward(Tape& tape);
  void assume_backward(const Tape& tape, plan::OpId op);
  /// What the next operator took beside its inputs and outputs, if `peak_bytes` was its baseline.
  [[nodiscard]] int64_t workspace_bytes(const Tape& tape, int64_t peak_bytes) const;
  /// With a precedent: reads the allocator, and gives the precedent up for good if it was too low.
  void check_assumption(const Tape& tape);
  /// With a precedent: whether to observe operators all the same, as is done for the few between forward and backward.
  void observe(bool observes) {
    if (meter_ && precedent_) meter_->set_observing(observes);
  }
  /// The live bytes that the evictor goes by.
  [[nodiscard]] int64_t live_bytes_of(const Tape& tape) const;

  // The program's own work and the tape's take turns. Both count towards the peak, but only the program's makes
  // baselines, which are what is live apart from the bytes that the tape holds.

  /// The program has been running, while the tape held `own_bytes` throughout.
  void end_programs_turn(int64_t own_bytes);
  void end_tapes_turn();

  /// The highest baseline since the last call.
  int64_t take_baseline_bytes() { return std::exchange(highest_bytes_, 0); }

  /// Enters that as the baseline of the operator last seen, whether in forward or in backward.
  void close_last_operator(Tape& tape);

  /// `op` has been appended to the tape, for `call` if there was one. The nodes that were made after `probes_from`, if
  /// any, may be probed.
  void after_forward(const Tape& tape, plan::OpId op, const Call* call = nullptr,
                     c10::ArrayRef<c10::IValue> results = {}, const GraphMark* probes_from = nullptr);

  /// Probes the node of the latest operator, within the budget, if its backward alone may come near that.
  void probe_latest(Tape& tape);
  /// Probes every node that may matter, in up to `most_bytes` of live memory. Returns whether each came to its end.
  bool probe_all(Tape& tape, int64_t most_bytes);
  /// Probes the nodes that had no room right after their forward, in what the budget leaves now. Returns whether that
  /// was enough for them all.
  bool probe_stopped(const Tape& tape);

  /// The latest operator saves the inputs of a checkpoint, or is inside one and has `bytes` saved that the checkpoint's
  /// second run will bring back.
  void begin_checkpoint() { entries_.back().recomputed_bytes = 0; }
  void add_to_checkpoint(int64_t bytes);

  /// Whether the operator last seen is `op`, in backward.
  [[nodiscard]] bool is_in_backward_of(plan::OpId op) const {
    return in_backward_ && op == last_op_ && !is_after_node_;
  }
  void before_backward(const Tape& tape, plan::OpId op);

  /// The tape has freed `bytes` that this node no longer needs. The planner counts them until the next operator.
  /// Another plan may keep them for a replay, which a step that isn't measured wouldn't notice, so this is for the CPU.
  void note_freed_by_node(int64_t bytes) { freed_by_node_bytes_ += std::max<int64_t>(bytes, 0); }

  /// The node of the operator last seen has run. Operators that saved nothing may follow, unannounced.
  void after_node(Tape& tape);

  /// What comes next, such as an optimiser, is no part of the step.
  void after_backward();

  /// How much to assume of the rest of the step.
  enum class Outlook {
    kLeast,         ///< What is sure: logits go once their loss is taken, and unknown formulas have no temporaries.
    kInputsAlone,   ///< The same, and if an input needs a gradient, the weights get none, as in attribution.
    kStarted,       ///< Backward has begun, so all that the program holds is known.
    kStartedLeast,  ///< The same, with no temporaries for unknown formulas.
    kSafe,          ///< A loss is still to come, and temporaries are larger than expected.
  };

  /// What the program may yet add to every baseline.
  struct Unknowns {
    /// Forward hasn't ended on a loss, so the model may be called again. Its gradients then wait for the other call's.
    int64_t waiting_gradient_bytes = 0;
    int64_t more_results_bytes = 0;  ///< The results of a few such calls, and their gradients.
    int64_t loss_count = 0;          ///< Of those that forward has ended on.
  };

  void leave_out_gradients_of(std::unordered_set<const c10::TensorImpl*> paged_weights) {
    estimator_.leave_out_gradients_of(std::move(paged_weights));
  }

  /// Whether to take it as sure that each of several losses gets a backward of its own.
  void expect_backward_for_each_loss(bool expects) { expects_backward_for_each_loss_ = expects; }

  /// What the program holds as it leaves the scope, and will have let go of when backward begins: the weights that
  /// autocast has cast, and results that go straight into a loss.
  [[nodiscard]] std::vector<plan::ValueId> values_about_to_leave(const Tape& tape) const;

  /// Fills in the backward baselines of the tape's trace, from the graph or from a measured step just like it.
  Unknowns estimate_backward(Tape& tape, Outlook outlook) const;
  static void copy_backward(Tape& tape, const plan::Trace& measured);

  /// The baselines of the tape's operators, with backward's as they were measured.
  [[nodiscard]] std::vector<plan::Baseline> measured(const Tape& tape) const;
  /// The same, without the room that forward gained by freeing older tensors, which the next step may not have.
  [[nodiscard]] std::vector<plan::Baseline> repeatable(const Tape& tape) const;

  [[nodiscard]] std::span<const TileRole> tile_roles() const { return tile_roles_; }

 private:
  struct Entry {
    int64_t untracked_bytes = 0;    // live after the operator, but no value of the tape
    int64_t recomputed_bytes = -1;  // in a checkpoint: what it has saved up to this operator
    bool has_saved = false;
    int64_t waiting_bytes = 0;
    int64_t backward_bytes = 0;
  };

  void assume(const Tape& tape, int64_t baseline_bytes);
  [[nodiscard]] plan::Backwards expected_backwards(const BackwardEstimator::Estimate& estimate, Outlook outlook) const;

  std::unique_ptr<Meter> meter_;
  int64_t reserve_bytes_;  // part of every baseline
  std::optional<Precedent> precedent_;
  int64_t assumed_baseline_bytes_ = 0;
  int64_t assumptions_ = 0;
  bool has_assumed_ = false;
  bool expects_backward_for_each_loss_ = false;
  bool distrusts_precedents_ = false;
  BackwardEstimator estimator_;
  std::vector<TileRole> tile_roles_;  // by operator
  std::vector<Entry> entries_;
  std::vector<plan::ValueId> cached_casts_;
  int64_t peak_bytes_ = 0;
  int64_t highest_bytes_ = 0;
  int64_t freed_by_node_bytes_ = 0;
  plan::OpId last_op_ = plan::kNone;
  bool in_backward_ = false;
  bool is_after_node_ = false;
};

}  // namespace slimgrad::detail
