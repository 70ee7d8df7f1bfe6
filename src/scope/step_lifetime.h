// How much of a step's graph is still alive, and so whether the step is over.
//
// Nothing tells that a step has ended. Outputs that the loss didn't use keep their part of the graph until the program
// drops them, which may be after the next forward, so a graph counts as gone once most of what it saved is.
#pragma once

#include <atomic>
#include <cstdint>

namespace slimgrad::detail {

/// Part of a Step. Any thread may call it, without the step's lock.
class StepLifetime {
 public:
  void add_saved(int64_t bytes) {
    saved_bytes_ += bytes;
    waiting_bytes_ += bytes;
  }
  void remove_saved(int64_t bytes) { waiting_bytes_ -= bytes; }
  void set_operator_count(int64_t count) { operator_count_ = count; }
  void note_backward() { has_run_backward_ = true; }

  [[nodiscard]] bool has_saved() const { return saved_bytes_ > 0; }
  [[nodiscard]] bool has_run_backward() const { return has_run_backward_; }
  [[nodiscard]] bool awaits_backward() const { return waiting_bytes_ > 0 && !has_run_backward_; }
  /// Of the saved tensors that autograd still holds.
  [[nodiscard]] int64_t waiting_bytes() const { return waiting_bytes_; }

  [[nodiscard]] bool is_graph_mostly_gone() const {
    return static_cast<double>(waiting_bytes_) <= kStragglerShare * static_cast<double>(saved_bytes_);
  }

  /// Whether the next operator, or with `at_entry` the next forward, should start a new step.
  [[nodiscard]] bool is_over(bool at_entry) const {
    if (waiting_bytes_ == 0 && at_entry) return true;
    return is_graph_mostly_gone() &&
           (has_run_backward_ || operator_count_ > (at_entry ? kMostDroppedAtEntry : kMostDropped));
  }

 private:
  static constexpr double kStragglerShare = 0.25;
  // Where forwards are dropped without a backward, as in evaluation without `no_grad`, a step would otherwise go on for
  // ever, since each graph outlives the start of the next. It ends after this many operators.
  static constexpr int64_t kMostDroppedAtEntry = 256;
  static constexpr int64_t kMostDropped = 4096;

  std::atomic<int64_t> operator_count_ = 0;
  std::atomic<int64_t> saved_bytes_ = 0;
  std::atomic<int64_t> waiting_bytes_ = 0;
  std::atomic<bool> has_run_backward_ = false;
};

}  // namespace slimgrad::detail
