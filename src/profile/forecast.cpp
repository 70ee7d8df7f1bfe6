#include "profile/forecast.h"

#include <cmath>

#include "plan/planner.h"
#include "plan/simulator.h"

namespace slimgrad::detail {
namespace {

constexpr int kForecastBudgets = 6;
constexpr double kLeastBudgetRatio = 1.05;  // between neighbours
// No two first steps make quite the same choices.
constexpr int64_t kBudgetBytesPerSpareByte = 32;

/// Without a budget, the tape doesn't record how to replay what is dear.
plan::Trace as_without_budget(plan::Trace trace) {
  for (plan::Op& op : trace.ops) {
    if (!op.compute_bound || op.is_matrix_product) continue;
    op.replayable = false;
    op.inputs.clear();
    op.overwrites = plan::kNone;
  }
  return trace;
}

plan::Plan plan_at(const plan::Trace& trace, std::optional<int64_t> budget_bytes) {
  using enum plan::Goal::Kind;
  if (!budget_bytes) return plan::make_plan(as_without_budget(trace), {.kind = kFree});
  if (budget_bytes == kMinBudget) return plan::make_plan(trace, {.kind = kLeast});
  return plan::make_plan(trace, {.kind = kBudget, .budget_bytes = *budget_bytes});
}

/// From the recording's own replays if it can be, since a plain forward also pays for page faults and first calls.
double seconds_per_modelled_second(std::span<const FinishedStep> steps, const StepTimes& times) {
  double replay_seconds = 0;
  double modelled_replay_seconds = 0;
  double modelled_forward_seconds = 0;
  for (const FinishedStep& step : steps) {
    replay_seconds += step.report->stats.recompute_seconds;
    modelled_replay_seconds += plan::Simulator(step.trace).run({.kind = plan::Goal::Kind::kLeast}).replay_seconds;
    for (const plan::Op& op : step.trace.ops) modelled_forward_seconds += op.seconds;
  }
  if (times.replays_were_timed && replay_seconds > 0 && modelled_replay_seconds > 0) {
    return replay_seconds / modelled_replay_seconds;
  }
  return modelled_forward_seconds > 0 ? times.forward_seconds / modelled_forward_seconds : 0;
}

}  // namespace

plan::Trace as_first_step(const FinishedStep& step) {
  plan::Trace trace = step.trace;
  for (size_t op = 0; op < trace.ops.size(); ++op) {
    plan::Baseline& baseline = trace.ops[op].baseline;
    const plan::Baseline& expected = step.expected.ops[op].baseline;
    baseline.waiting_bytes = std::max(baseline.waiting_bytes, expected.waiting_bytes);
    baseline.backward_bytes = std::max(baseline.backward_bytes, expected.backward_bytes);
  }
  return trace;
}

int64_t least_accepted_budget(const plan::Trace& trace) {
  const int64_t bytes = plan::least_first_budget(trace, {.kind = plan::Goal::Kind::kBudget});
  return bytes + bytes / kBudgetBytesPerSpareByte + 1;
}

std::vector<Profile::Forecast> forecast_budgets(std::span<const FinishedStep> steps, const StepTimes& times) {
  if (steps.empty()) return {};
  int64_t lowest_bytes = 0;
  for (const FinishedStep& step : steps) {
    lowest_bytes = std::max(lowest_bytes, least_accepted_budget(as_first_step(step)));
  }
  const double scale = seconds_per_modelled_second(steps, times);

  std::vector<Profile::Forecast> forecasts;
  const auto add = [&](std::optional<int64_t> budget_bytes) {
    Profile::Forecast forecast{budget_bytes, 0, times.seconds};
    for (const FinishedStep& step : steps) {
      const plan::Plan plan = plan_at(step.trace, budget_bytes);
      forecast.peak_bytes = std::max(forecast.peak_bytes, plan.peak_bytes);
      forecast.seconds += scale * plan.replay_seconds;
    }
    forecasts.push_back(forecast);
  };
  add(std::nullopt);
  const double span = static_cast<double>(forecasts.front().peak_bytes) / static_cast<double>(lowest_bytes);
  const int count =
      span > 1 ? std::min(static_cast<int>(std::log(span) / std::log(kLeastBudgetRatio)), kForecastBudgets) : 0;
  for (int i = count - 1; i >= 0; --i) {
    const double bytes = static_cast<double>(lowest_bytes) * std::pow(span, static_cast<double>(i) / count);
    add(parse_bytes(format_bytes(static_cast<int64_t>(bytes))));  // the very budget that is printed
  }
  add(kMinBudget);
  return forecasts;
}

}  // namespace slimgrad::detail
