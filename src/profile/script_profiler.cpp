#include "profile/script_profiler.h"

#include "profile/summary.h"
#include "torch/fmt.h"

namespace slimgrad::detail {
namespace {

// The first step that is measured is slow, and may allocate once and for all, as DDP's second forward does.
constexpr int64_t kFirstReportedStep = 3;
// Steps whose sizes are within this ratio count as equally large.
constexpr double kAlikeRatio = 1.1;
// A script that goes on gets another report only for a step that is this much larger.
constexpr double kNewsRatio = 1.5;

bool exceeds(int64_t size, double ratio, int64_t other) {
  return static_cast<double>(size) > ratio * static_cast<double>(other);
}

}  // namespace

void ScriptProfiler::begin_step(int64_t input_size, const Holdings& holdings) {
  observer_.emplace(log_.value(), std::nullopt, holdings);
  ++step_count_;
  input_size_ = input_size;
  if (std::exchange(records_next_step_, false) || (recorded_ && input_size > recorded_->input_size)) {
    recording_scope_.emplace(ScopeOptions{.budget_bytes = kMinBudget});
  }
}

void ScriptProfiler::end_step(const Holdings& holdings, Ending ending) {
  const bool was_recorded = std::exchange(recording_scope_, std::nullopt).has_value();
  const bool has_trained = has_seen_backward();
  Kept kept{observer_.value().finish(holdings), step_count_, input_size_, 0};
  observer_.reset();
  kept.step.timeline.trained.clear();  // the script may be about to delete its model
  kept.plain_peak_bytes = kept.step.plain_peak_bytes();
  if (ending == Ending::kWhole && (has_trained || !recorded_)) {
    keep_whole(std::move(kept), was_recorded);
  } else if (ending != Ending::kWhole) {
    records_next_step_ = was_recorded;
    if (!cut_short_ || ending == Ending::kOutOfMemory) cut_short_ = {std::move(kept), ending, was_recorded};
  }
}

void ScriptProfiler::close() {
  recording_scope_.reset();
  observer_.reset();
  log_.reset();
}

void ScriptProfiler::keep_whole(Kept kept, bool was_recorded) {
  if (was_recorded) {
    resting_limit_bytes_ = std::max(resting_limit_bytes_, resting_limit_after(kept.step));
    if (!recorded_ || kept.plain_peak_bytes >= recorded_->plain_peak_bytes) {
      kept.step.calibrate();
      recorded_ = std::move(kept);
    } else {
      recorded_->input_size = std::max(recorded_->input_size, kept.input_size);
    }
    return;
  }
  // The third step replaces the second, unless that was much larger.
  if (kept.number <= kFirstReportedStep && measured_ && kept.input_size >= measured_->input_size &&
      !exceeds(measured_->plain_peak_bytes, kNewsRatio * kNewsRatio, kept.plain_peak_bytes)) {
    most_measured_bytes_ = 0;
  }
  if (measured_ && kept.plain_peak_bytes <= most_measured_bytes_) return;
  // Something other than the first input has made this step larger, and may last.
  records_next_step_ =
      recorded_ && kept.number >= kFirstReportedStep &&
      exceeds(kept.plain_peak_bytes, kAlikeRatio, std::max(most_measured_bytes_, recorded_->plain_peak_bytes));
  most_measured_bytes_ = kept.plain_peak_bytes;
  kept.step.calibrate();
  measured_ = std::move(kept);
}

bool ScriptProfiler::has_measured_the_largest() const {
  if (!measured_ || !recorded_) return measured_.has_value();
  // A recorded step's plain peak is only an estimate, so it takes a larger input or a much larger peak to prefer it.
  const bool has_larger_input = exceeds(recorded_->input_size, kAlikeRatio, measured_->input_size);
  const bool is_later = recorded_->number > measured_->number;
  return !exceeds(recorded_->plain_peak_bytes, has_larger_input ? 1 : kNewsRatio, measured_->plain_peak_bytes) ||
         !(has_larger_input || is_later);
}

int64_t ScriptProfiler::largest_peak_bytes() const {
  if (has_measured_the_largest() && measured_) return measured_->plain_peak_bytes;
  return recorded_ ? recorded_->plain_peak_bytes : 0;
}

bool ScriptProfiler::is_report_due(bool is_last) const {
  if (!measured_ && !recorded_ && !cut_short_) return false;
  if (cut_short_ && (cut_short_->ending == Ending::kOutOfMemory ||
                     (is_last && exceeds(cut_short_->partial.plain_peak_bytes, kAlikeRatio, largest_peak_bytes())))) {
    return true;
  }
  if (!reported_peak_bytes_) return is_last || step_count_ >= kFirstReportedStep;
  return exceeds(largest_peak_bytes(), is_last ? kAlikeRatio : kNewsRatio, *reported_peak_bytes_);
}

Profile ScriptProfiler::report() {
  reported_peak_bytes_ = largest_peak_bytes();
  const std::optional<CutShort> cut_short = std::exchange(cut_short_, std::nullopt);
  const std::optional<Kept>& whole = has_measured_the_largest() ? measured_ : recorded_;
  // A step that got further than any whole one is the largest, although only its beginning is known.
  const bool shows_partial =
      cut_short && (!whole || exceeds(cut_short->partial.plain_peak_bytes, kNewsRatio, whole->plain_peak_bytes));
  const Kept& shown = shows_partial ? cut_short->partial : whole.value();
  const bool is_recording = recorded_ && &shown == &*recorded_;
  Profile profile = is_recording ? describe_as_plain(shown.step) : describe(shown.step);

  Evidence evidence{.recorded = recorded_ ? &recorded_->step : nullptr, .resting_limit_bytes = resting_limit_bytes_};
  if (recorded_) evidence.growth = std::max(1.0, share_of(shown.plain_peak_bytes, recorded_->plain_peak_bytes));
  if (cut_short) {
    const int64_t peak_bytes =
        std::ranges::max(cut_short->partial.step.timeline.samples, {}, &Sample::peak_bytes).peak_bytes;
    const bool ran_out = cut_short->ending == Ending::kOutOfMemory;
    if (ran_out) evidence.fatal_peak_bytes = peak_bytes;
    evidence.failed_at_least_budget = ran_out && cut_short->was_recorded;
    profile.words.preface =
        fmt::format("Step {} was cut short {}, {} above its start. ", cut_short->partial.number,
                    ran_out ? "when it ran out of memory" : "by an exception", format_bytes(peak_bytes));
  }
  profile.words.subject =
      shows_partial      ? "The part that ran"
      : step_count_ == 1 ? "Step 1, the only one,"
                         : fmt::format("Step {}, the largest {},", shown.number, cut_short ? "whole one" : "so far");
  add_predictions(profile, shown.step, evidence, audience_);
  return profile;
}

}  // namespace slimgrad::detail
