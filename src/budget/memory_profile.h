// The memory around each operator that no eviction can free: measured as the step goes, and estimated for what is
// still to come.
#pragma once

#include "budget/backward_estimator.h"
#include "memory/meter.h"
#include "tape/tape.h"

namespace slimgrad::detail {

/// Owned by a Step.
class MemoryProfile {
 public:
  explicit MemoryProfile(c10::Device device) : meter_(Meter::start(device, Meter::OtherThreads::kIgnored)) {}

  /// Null once the step is over.
  [[nodiscard]] Meter* meter() const { return meter_.get(); }
  void stop() { meter_ = nullptr; }
  [[nodiscard]] int64_t live_bytes() const { return meter_ ? meter_->live_bytes() : 0; }
  [[nodiscard]] int64_t peak_bytes() const { return peak_bytes_; }

  // The program's own work and the tape's take turns. Both count towards the peak, but only the program's makes
  // baselines, which are what is live apart from the bytes that the tape holds.

  /// The program has been running, while the tape held `own_bytes` throughout.
  void end_programs_turn(int64_t own_bytes);
  void end_tapes_turn();

  /// The highest baseline since the last call.
  int64_t take_baseline_bytes() { return std::exchange(highest_bytes_, 0); }

  /// Enters that as the baseline of the operator last seen, whether in forward or in backward.
  void close_last_operator(Tape& tape);

  /// `op` has been appended to the tape.
  void after_forward(const Tape& tape, plan::OpId op, c10::ArrayRef<c10::IValue> results);

  /// The latest operator saves the inputs of a checkpoint, or is inside one and has `bytes` saved that the checkpoint's
  /// second run will bring back.
  void begin_checkpoint() { entries_.back().recomputed_bytes = 0; }
  void add_to_checkpoint(int64_t bytes);

  /// Whether the operator last seen is `op`, in backward.
  [[nodiscard]] bool is_in_backward_of(plan::OpId op) const { return in_backward_ && op == last_op_; }
  void before_backward(const Tape& tape, plan::OpId op);

  /// What comes next, such as an optimiser, is no part of the step.
  void after_backward() { last_op_ = plan::kNone; }

  /// How much to assume of the rest of the step.
  enum class Outlook {
    kLeast,         ///< What is sure: logits go once their loss is taken, and unknown formulas have no temporaries.
    kStarted,       ///< Backward has begun, so all that the program holds is known.
    kStartedLeast,  ///< The same, with no temporaries for unknown formulas.
    kSafe,          ///< A loss is still to come, and temporaries are larger than expected.
  };

  /// Fills in the backward baselines of the tape's trace, from the graph or from a measured step just like it.
  void estimate_backward(Tape& tape, Outlook outlook) const;
  static void copy_backward(Tape& tape, const plan::Trace& measured);

  /// The tape's trace with backward's baselines as they were measured.
  [[nodiscard]] plan::Trace measured(const Tape& tape) const;

 private:
  struct Entry {
    int64_t untracked_bytes = 0;    // live after the operator, but no value of the tape
    int64_t recomputed_bytes = -1;  // in a checkpoint: what it has saved up to this operator
    int64_t waiting_bytes = 0;
    int64_t backward_bytes = 0;
  };

  std::unique_ptr<Meter> meter_;
  BackwardEstimator estimator_;
  std::vector<Entry> entries_;
  int64_t peak_bytes_ = 0;
  int64_t highest_bytes_ = 0;
  plan::OpId last_op_ = plan::kNone;
  bool in_backward_ = false;
};

}  // namespace slimgrad::detail
