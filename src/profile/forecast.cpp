#include "profile/forecast.h"

#include <cmath>

#include "plan/planner.h"
#include "plan/simulator.h"
#include "rules/cost.h"

namespace slimgrad::detail {
namespace {

constexpr int kForecastBudgets = 6;
constexpr double kLeastBudgetRatio = 1.05;  // between neighbours
// No two first steps make quite the same choices.
constexpr int64_t kBudgetBytesPerSpareByte = 32;
// However far off the estimates of overheads are, they don't explain more of a measured time than this.
constexpr double kMostOverheadShare = 0.75;

/// The operators that a scope without a budget leaves to PyTorch. It mirrors SmallLoop: see Note [Small loops].
std::vector<bool> find_small_loops(const plan::Trace& trace) {
  constexpr int64_t kMostBytes = 128_KiB;
  constexpr int kUsesInLoop = 16;
  std::vector<bool> is_skipped;
  std::unordered_map<plan::ValueId, int> uses;
  bool is_in_loop = false;
  for (const plan::Op& op : trace.ops) {
    is_skipped.push_back(is_in_loop);
    if (std::ranges::any_of(op.outputs, [&](plan::ValueId made) { return trace.values[made].bytes > kMostBytes; })) {
      is_in_loop = false;
      if (!uses.empty()) uses.clear();
    } else if (op.compute_bound) {
      for (const plan::ValueId input : op.inputs) {
        if (trace.values[input].producer == plan::kNone && ++uses[input] >= kUsesInLoop) is_in_loop = true;
      }
    }
  }
  return is_skipped;
}

/// Without a budget, the tape doesn't record how to replay what is dear, or anything in a small loop.
plan::Trace as_without_budget(plan::Trace trace, const std::vector<bool>& is_skipped) {
  for (size_t id = 0; id < trace.ops.size(); ++id) {
    plan::Op& op = trace.ops[id];
    if (!is_skipped[id] && (!op.compute_bound || op.is_matrix_product)) continue;
    if (is_skipped[id]) op.seconds = 0;  // the time that may go to replays is a share of the recorded operators'
    op.replayable = false;
    op.inputs.clear();
    op.overwrites = plan::kNone;
  }
  return trace;
}

/// What a scope spends on recording. An accelerator hides that behind any kernel that outlasts its launch.
double recording_seconds(const plan::Trace& trace, const ObservedStep& timed,
                         const std::vector<bool>& is_skipped = {}) {
  const double launch_seconds = traffic_cost(0, timed.device).seconds;
  int operators = 0;
  for (size_t id = 0; id < trace.ops.size(); ++id) {
    const bool is_recorded = is_skipped.empty() || !is_skipped[id];
    if (is_recorded && (timed.device.is_cpu() || trace.ops[id].seconds <= launch_seconds)) ++operators;
  }
  // In Python's modules, each weight costs about as much as two more operators.
  const auto weights = std::ranges::count(trace.values, plan::kNone, &plan::Value::producer);
  const double weights_per_operator = static_cast<double>(weights) / static_cast<double>(trace.ops.size());
  return operators * (1 + 2 * weights_per_operator) * timed.overheads.seconds_per_operator;
}

/// Of the checksums that are taken when saved tensors are evicted. Those of replays are part of the replays' time.
double hashing_seconds(int64_t evicted_bytes, const ObservedStep& timed) {
  return timed.device.is_cpu() ? static_cast<double>(evicted_bytes) * timed.overheads.seconds_per_hashed_byte : 0;
}

int64_t evicted_bytes_of(const plan::Trace& trace, const plan::Plan& plan) {
  int64_t bytes = 0;
  for (size_t id = 0; id < plan.treatments.size(); ++id) {
    const plan::Value& value = trace.values[id];
    if (!value.saved_by.empty() && plan.treatments[id] != plan::Treatment::kHold) bytes += value.bytes;
  }
  return bytes;
}

/// From the recording's own replays if it can be, since a plain forward also pays for page faults and first calls. On
/// an accelerator, only the replays' launches are timed.
double price_replays(std::span<const FinishedStep* const> steps, const ObservedStep& timed) {
  double replay_seconds = 0;
  double modelled_replay_seconds = 0;
  double modelled_forward_seconds = 0;
  for (const FinishedStep* step : steps) {
    replay_seconds += step->report->stats.recompute_seconds;
    modelled_replay_seconds += plan::Simulator(step->trace).run({.kind = plan::Goal::Kind::kLeast}).replay_seconds;
    for (const plan::Op& op : step->trace.ops) modelled_forward_seconds += op.seconds;
  }
  if (timed.device.is_cpu() && replay_seconds > 0 && modelled_replay_seconds > 0) {
    return replay_seconds / modelled_replay_seconds;
  }
  return modelled_forward_seconds > 0 ? timed.timeline.forward_seconds / modelled_forward_seconds : 0;
}

double without_overhead(double seconds, double overhead_seconds) {
  return seconds - std::min(overhead_seconds, kMostOverheadShare * seconds);
}

}  // namespace

plan::Trace as_first_step(const FinishedStep& step) {
  plan::Trace trace = step.trace;
  for (size_t op = 0; op < step.expected.size(); ++op) {
    plan::Baseline& baseline = trace.ops[op].baseline;
    const plan::Baseline& expected = step.expected[op];
    baseline.waiting_bytes = std::max(baseline.waiting_bytes, expected.waiting_bytes);
    baseline.backward_bytes = std::max(baseline.backward_bytes, expected.backward_bytes);
  }
  return trace;
}

int64_t least_accepted_budget(const plan::Trace& trace, const plan::Offload& offload) {
  const int64_t bytes = plan::least_first_budget(trace, {.kind = plan::Goal::Kind::kBudget, .offload = offload});
  return bytes + bytes / kBudgetBytesPerSpareByte + 1;
}

int64_t as_printed(int64_t bytes) {
  return parse_bytes(format_bytes(std::max<int64_t>(bytes, 1)));
}

double unobserved_seconds(const ObservedStep& step) {
  const std::vector<Sample>& samples = step.timeline.samples;
  if (!step.device.is_cpu()) return samples.back().seconds;
  return without_overhead(samples.back().seconds,
                          static_cast<double>(samples.size()) * step.overheads.seconds_per_sample);
}

double plain_seconds(const ObservedStep& step) {
  double overhead_seconds = 0;
  for (const FinishedStep* scoped : step.trained()) {
    const ScopeStats& stats = scoped->report->stats;
    overhead_seconds += stats.recompute_seconds + recording_seconds(scoped->trace, step) +
                        hashing_seconds(stats.recomputed_bytes, step);
  }
  return without_overhead(unobserved_seconds(step), overhead_seconds);
}

Forecaster::Forecaster(const ObservedStep& recorded, const ObservedStep& timed)
    : steps_(recorded.trained()),
      timed_(timed),
      plain_seconds_(plain_seconds(timed)),
      seconds_per_modelled_second_(price_replays(steps_, timed)) {
  for (const FinishedStep* step : steps_) {
    least_budget_ = std::max(least_budget_, least_accepted_budget(as_first_step(*step)));
  }
}

Profile::Forecast Forecaster::at(std::optional<int64_t> budget_bytes) const {
  using enum plan::Goal::Kind;
  Profile::Forecast forecast{budget_bytes, 0, plain_seconds_};
  for (const FinishedStep* step : steps_) {
    const plan::Trace& trace = step->trace;
    const std::vector<bool> is_skipped = budget_bytes ? std::vector<bool>() : find_small_loops(trace);
    const plan::Plan plan = !budget_bytes ? plan::make_plan(as_without_budget(trace, is_skipped), {.kind = kFree})
                            : budget_bytes == kMinBudget
                                ? plan::make_plan(trace, {.kind = kLeast})
                                : plan::make_plan(trace, {.kind = kBudget, .budget_bytes = *budget_bytes});
    forecast.peak_bytes = std::max(forecast.peak_bytes, plan.peak_bytes);
    forecast.seconds += seconds_per_modelled_second_ * plan.replay_seconds +
                        recording_seconds(trace, timed_, is_skipped) +
                        hashing_seconds(evicted_bytes_of(trace, plan), timed_);
  }
  return forecast;
}

std::vector<Profile::Forecast> Forecaster::at_each_budget() const {
  std::vector forecasts{at(std::nullopt)};
  const double span = static_cast<double>(forecasts.front().peak_bytes) / static_cast<double>(least_budget_);
  const int count =
      span > 1 ? std::min(static_cast<int>(std::log(span) / std::log(kLeastBudgetRatio)), kForecastBudgets) : 0;
  for (int i = count - 1; i >= 0; --i) {
    const double bytes = static_cast<double>(least_budget_) * std::pow(span, static_cast<double>(i) / count);
    forecasts.push_back(at(as_printed(static_cast<int64_t>(bytes))));
  }
  forecasts.push_back(at(kMinBudget));
  return forecasts;
}

int64_t Forecaster::least_budget_with_offload() const {
  // The target is unknown, so it is taken to be a disk of 1 GB/s that is never full.
  constexpr plan::Offload kAnyDisk{.seconds_per_byte = 1e-9, .capacity_bytes = 1024 * 1024_GiB};
  int64_t bytes = 0;
  for (const FinishedStep* step : steps_)
    bytes = std::max(bytes, least_accepted_budget(as_first_step(*step), kAnyDisk));
  return bytes;
}

std::optional<int64_t> Forecaster::least_budget_with_tiles() const {
  int64_t bytes = 0;
  for (const FinishedStep* step : steps_) {
    bytes = std::max(
        bytes, step->tiled_budget_bytes ? *step->tiled_budget_bytes : least_accepted_budget(as_first_step(*step)));
  }
  return bytes < least_budget_ ? std::optional(bytes) : std::nullopt;
}

}  // namespace slimgrad::detail
