// A profile of a script, whose steps come once each and may differ in size.
#pragma once

#include "profile/profiler.h"

namespace slimgrad::detail {

/// Follows the largest step. A step can either be measured as it is or be recorded at the least budget, and its size
/// is known only afterwards, so the input decides: the first step and each with a larger input than any recorded one
/// are recorded, and the others are measured. That also gives forecasts for a script whose plain steps don't fit.
///
/// One thread makes, uses and destroys it.
class ScriptProfiler {
 public:
  enum class Ending { kWhole, kInterrupted, kOutOfMemory };

  /// `script` is the script and its arguments, quoted for a shell.
  explicit ScriptProfiler(std::string script) : audience_{Audience::Kind::kCommand, std::move(script)} {}

  /// `input_size` is the number of elements in the arguments of the step's first forward.
  void begin_step(int64_t input_size, const Holdings& holdings);
  void end_step(const Holdings& holdings, Ending ending);

  /// The steps that have begun.
  [[nodiscard]] int64_t step_count() const { return step_count_; }
  [[nodiscard]] bool is_in_step() const { return observer_.has_value(); }
  [[nodiscard]] bool has_seen_backward() const { return observer_ && observer_->has_seen_backward(); }
  /// In a step that is being recorded, the scope in which each of its forwards must run.
  [[nodiscard]] const std::optional<Scope>& recording_scope() const { return recording_scope_; }

  /// Whether a report is worth printing now. The script's end sets a lower bar.
  [[nodiscard]] bool is_report_due(bool is_last) const;
  Profile report();

  /// No step may follow. Python destroys objects late, and the thread's logs must end in order.
  void close();

 private:
  struct Kept {
    ObservedStep step;
    int64_t number;
    int64_t input_size;
    int64_t plain_peak_bytes;
  };
  struct CutShort {
    Kept partial;
    Ending ending;
    bool was_recorded;
  };

  void keep_whole(Kept kept, bool was_recorded);
  [[nodiscard]] bool has_measured_the_largest() const;
  [[nodiscard]] int64_t largest_peak_bytes() const;

  Audience audience_;
  std::optional<StepLog> log_{std::in_place};  // a script may enter its own scope before a step's first forward
  int64_t step_count_ = 0;
  int64_t input_size_ = 0;
  std::optional<StepObserver> observer_;
  std::optional<Scope> recording_scope_;
  bool records_next_step_ = true;

  std::optional<Kept> measured_;
  std::optional<Kept> recorded_;
  std::optional<CutShort> cut_short_;  // since the last report
  int64_t most_measured_bytes_ = 0;
  int64_t resting_limit_bytes_ = 0;
  std::optional<int64_t> reported_peak_bytes_;
};

}  // namespace slimgrad::detail
