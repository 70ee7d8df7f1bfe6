// What the scheduler achieves on whole models when it has no plan.
#include <gtest/gtest.h>

#include <cmath>

#include "models.h"
#include "plan/simulator.h"

namespace slimgrad::detail::plan {
namespace {

double peak_share(const Forecast& forecast, const Trace& trace) {
  return static_cast<double>(forecast.peak_bytes) / static_cast<double>(plain_peak_bytes(trace));
}

TEST(FirstStep, WithoutABudgetSavesAThirdForSixPercent) {
  for (const auto& [trace, share] : {std::pair{resnet50(), 0.65}, {vit(), 0.66}, {gpt2(), 0.48}}) {
    const Forecast forecast = Simulator(trace).run({});
    EXPECT_LE(peak_share(forecast, trace), share);
    EXPECT_LE(forecast.replay_seconds, 0.06 * 3 * forward_seconds(trace));
  }
}

TEST(FirstStep, WithoutABudgetIsNeverAbovePlain) {
  int lower = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    const Trace trace = random_graph(seed, 2 + static_cast<int>(seed % 30));
    const double share = peak_share(Simulator(trace).run({}), trace);
    EXPECT_LE(share, 1) << seed;
    if (share < 1) ++lower;
  }
  EXPECT_GT(lower, 300);
}

TEST(FirstStep, RecomputesNextToNothingAndHoldsNoMoreWherePlainFits) {
  for (const Trace& trace : {resnet50(), vit(), gpt2(), gru(50), unsaved_stream(40)}) {
    for (const double share : {1.0, 1.5, 10.0, 100.0}) {
      const Forecast forecast = Simulator(trace).run(share_of_plain(trace, share));
      // Early in forward, nothing tells how short memory will get. So a value that the history of others depends on is
      // held, although plain PyTorch would have freed it, and something cheap is recomputed in its place.
      EXPECT_LE(forecast.replay_seconds, share >= 100 ? 0 : 0.02 * forward_seconds(trace)) << share;
      EXPECT_LE(peak_share(forecast, trace), 1) << share;
    }
  }
}

TEST(FirstStep, MeetsTightBudgetsForLessThanAForward) {
  for (const auto& [trace, share] :
       {std::pair{resnet50(), 0.3}, {vit(), 0.16}, {gpt2(), 0.26}, {gru(200), 0.75}, {unsaved_stream(40), 0.28}}) {
    const Goal goal = share_of_plain(trace, share);
    const Forecast forecast = Simulator(trace).run(goal);
    EXPECT_LE(forecast.peak_bytes, goal.budget_bytes) << share;
    EXPECT_LE(forecast.replay_seconds, forward_seconds(trace)) << share;
  }
}

TEST(FirstStep, OvershootsAnImpossibleBudgetLittleAndWithoutThrashing) {
  for (const Trace& trace : {resnet50(), vit(), gru(100), uniform_chain(300)}) {
    const Forecast forecast = Simulator(trace).run({Goal::Kind::kBudget, 1});
    EXPECT_LE(forecast.peak_bytes, least_first_budget(trace, {}) * 3 / 2);
    EXPECT_LE(forecast.replay_seconds, 3 * forward_seconds(trace));
  }
}

TEST(FirstStep, AtTheLeastGrowsAsTheSquareRoot) {
  for (const int length : {100, 1600}) {
    const Trace trace = uniform_chain(length);
    const Forecast forecast = Simulator(trace).run({Goal::Kind::kLeast});
    EXPECT_LE(forecast.peak_bytes, static_cast<int64_t>(std::sqrt(length)) * kMiB);
    EXPECT_LE(forecast.replay_seconds, 3 * forward_seconds(trace));
  }
}

TEST(FirstStep, AtTheLeastEvictsNothingUnderAPeakThatIsPast) {
  Trace trace = uniform_chain(50);
  trace.ops[0].baseline.forward_bytes = 50 * kMiB;
  EXPECT_EQ(Simulator(trace).run({Goal::Kind::kLeast}).replay_seconds, 0);
}

TEST(FirstStep, TakesLinearWorkHoweverTightTheBudget) {
  for (const int64_t values_per_slot : {10, 75, 1'000'000}) {
    const auto work = [&](int length) {
      const Trace trace = uniform_chain(length);
      return Simulator(trace).attempt({Goal::Kind::kBudget, (3 + length / values_per_slot) * kMiB}).work;
    };
    EXPECT_LE(work(30'000), 15 * work(3'000)) << values_per_slot;
  }
}

}  // namespace
}  // namespace slimgrad::detail::plan
