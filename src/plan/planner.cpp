#include "plan/planner.h"

#include <algorithm>

#include "plan/simulator.h"

namespace slimgrad::detail::plan {

Plan make_plan(const Trace& trace, const Goal& goal) {
  const Forecast forecast = Simulator(trace).run(goal);
  if (goal.kind == Goal::Kind::kFree) return {{}, forecast.peak_bytes, forecast.replay_seconds};
  return {forecast.evicted, forecast.peak_bytes, forecast.replay_seconds};
}

int64_t least_first_budget(const Trace& trace, const Goal& goal) {
  const Simulator simulator(trace);
  Goal trial = goal;
  trial.kind = Goal::Kind::kBudget;
  const auto fits = [&](int64_t bytes) {
    trial.budget_bytes = bytes;
    return simulator.attempt(trial).fits(bytes);
  };
  trial.budget_bytes = kUnlimited;
  const int64_t ample = simulator.run(trial).peak_bytes;
  int64_t low = 0;
  int64_t high = ample;
  while (high - low > high / 64 + 1) {
    const int64_t middle = low + (high - low) / 2;
    (fits(middle) ? high : low) = middle;
  }
  // Greedy choices can fail at one budget and succeed at a smaller one, and a real step never matches its forecast to
  // the byte. So the answer is in the middle of a run of budgets that all fit.
  const int64_t stride = high / 64 + 1;
  constexpr int kRun = 5;
  for (int run = 1; run < kRun;) {
    high += stride;
    run = high >= ample || fits(high) ? run + 1 : 0;
  }
  return high - kRun / 2 * stride;
}

}  // namespace slimgrad::detail::plan
