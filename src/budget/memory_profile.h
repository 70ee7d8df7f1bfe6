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

  /// The program has run since `resume`, while the tape held `held_bytes` throughout.
  void suspend(int64_t held_bytes);
  /// What the tape has done since `suspend` counts towards the peak, but is no baseline.
  void resume();

  /// The highest baseline since the last call.
  int64_t take() { return std::exchange(highest_bytes_, 0); }

  /// Files that under the operator last seen, whether in forward or in backward.
  void file(Tape& tape);

  /// `op` has been appended to the tape.
  void after_forward(Tape& tape, plan::OpId op, c10::ArrayRef<c10::IValue> results);

  /// The backward of `op` unpacks. Returns whether it is its first tensor.
  bool before_backward(Tape& tape, plan::OpId op);

  /// What comes next, such as an optimiser, is no part of the step.
  void after_backward() { last_op_ = plan::kNone; }

  /// Bytes that the tape has handed over to the running backward, and that its planner still counts as held.
  void hand_over(int64_t bytes) { handed_over_bytes_ = bytes; }

  /// How much to assume of the rest of the step.
  enum class Outlook {
    kStarted,  ///< Backward has begun, so all that the program holds is known.
    kLikely,   ///< Logits go once their loss is taken; a loss outside the scope needs nothing.
    kSafe,     ///< Neither, and temporaries are larger than expected.
  };

  /// Fills in the backward baselines of the tape's trace, from the graph or from a measured step just like it.
  void estimate(Tape& tape, Outlook outlook) const;
  static void copy(Tape& tape, const plan::Trace& measured);

  /// The tape's trace with backward's baselines as they were measured.
  [[nodiscard]] plan::Trace measured(const Tape& tape) const;

 private:
  struct Entry {
    int64_t untracked_bytes = 0;  // live after the operator, but no value of the tape
    int64_t waiting_bytes = 0;
    int64_t backward_bytes = 0;
  };

  std::unique_ptr<Meter> meter_;
  BackwardEstimator flow_;
  std::vector<Entry> entries_;
  int64_t peak_bytes_ = 0;
  int64_t highest_bytes_ = 0;
  int64_t handed_over_bytes_ = 0;
  plan::OpId last_op_ = plan::kNone;
  bool in_backward_ = false;
};

}  // namespace slimgrad::detail
