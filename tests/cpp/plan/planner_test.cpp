#include "plan/planner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "models.h"
#include "plan/simulator.h"

namespace slimgrad::detail::plan {
namespace {

/// Of every set of values that could be evicted on release, the least replay time within the budget.
double exhaustive_seconds(const Trace& trace, const Goal& goal) {
  const Simulator simulator(trace);
  const auto plan = std::make_shared<Plan>(Plan{.evict = std::vector<bool>(trace.values.size())});
  double best = std::numeric_limits<double>::infinity();
  for (unsigned set = 0; set < 1U << trace.values.size(); ++set) {
    for (size_t value = 0; value < trace.values.size(); ++value) plan->evict[value] = (set >> value & 1U) != 0;
    const Forecast forecast = simulator.attempt(goal, plan);
    if (forecast.fits(goal.budget_bytes)) best = std::min(best, forecast.replay_seconds);
  }
  return best;
}

/// The fewest replays of any schedule for `uniform_chain(length)` that holds at most `slots` values at once.
int fewest_chain_replays(int length, int slots) {
  constexpr int kImpossible = 1'000'000;
  // To hand out n values in reverse with s slots, one makes the j-th, holds it while handing out those after it, and
  // then starts again on those before it. In `first`, forward does the making.
  std::vector again(slots + 1, std::vector(length + 1, kImpossible));
  std::vector first = again;
  for (int s = 0; s <= slots; ++s) again[s][0] = 0;
  for (int s = 1; s <= slots; ++s) {
    first[s][1] = 0;
    for (int n = 1; n <= length; ++n) {
      for (int j = 1; j <= (s > 1 ? n : 1); ++j) {
        again[s][n] = std::min(again[s][n], j + again[s - 1][n - j] + again[s][j - 1]);
        first[s][n] = std::min(first[s][n], first[s - 1][n - j] + again[s][j - 1]);
      }
    }
  }
  return first[slots][length];
}

TEST(Planner, OffloadsOnlyWhereThatIsCheaper) {
  const Trace trace = vit();
  Goal goal = share_of_plain(trace, 0.2);
  const double recomputing = make_plan(trace, goal).replay_seconds;

  goal.offload = {.seconds_per_byte = 1 / 50e9, .capacity_bytes = kUnlimited};
  const Plan fast = make_plan(trace, goal);
  EXPECT_LE(fast.peak_bytes, goal.budget_bytes);
  EXPECT_LT(fast.replay_seconds, recomputing / 4);

  goal.offload.capacity_bytes = 100 * kMiB;
  const double bounded = make_plan(trace, goal).replay_seconds;
  EXPECT_GT(bounded, fast.replay_seconds);
  EXPECT_LT(bounded, recomputing);

  goal.offload = {.seconds_per_byte = 1 / 50e6, .capacity_bytes = kUnlimited};
  EXPECT_LE(make_plan(trace, goal).replay_seconds, 1.05 * recomputing);
}

TEST(Planner, OffloadsWhatCannotBeRecomputed) {
  Trace trace = uniform_chain(20);
  for (Op& op : trace.ops) {
    op.replayable = false;
    op.inputs.clear();
  }
  Goal goal{Goal::Kind::kBudget, 4 * kMiB};
  EXPECT_GT(make_plan(trace, goal).peak_bytes, goal.budget_bytes);
  goal.offload = {.seconds_per_byte = 1e-9, .capacity_bytes = kUnlimited};
  EXPECT_LE(make_plan(trace, goal).peak_bytes, goal.budget_bytes);
}

TEST(Planner, IsWithinFivePercentOfExhaustiveSearch) {
  int compared = 0;
  for (unsigned seed = 0; seed < 12; ++seed) {
    const Trace trace = random_graph(seed, 8);
    for (const double share : {0.9, 0.75}) {
      const Goal goal = share_of_plain(trace, share);
      const double best = exhaustive_seconds(trace, goal);
      if (std::isinf(best)) continue;
      const Plan plan = make_plan(trace, goal);
      EXPECT_LE(plan.peak_bytes, goal.budget_bytes) << seed << " at " << share;
      EXPECT_LE(plan.replay_seconds, 1.05 * best) << seed << " at " << share;
      ++compared;
    }
  }
  EXPECT_GE(compared, 12);
}

TEST(Planner, IsWithinFivePercentOfTheOptimumOnUniformChains) {
  for (const auto& [length, slots] : {std::pair{10, 4}, {20, 4}, {20, 10}, {50, 6}, {50, 10}, {100, 8}, {100, 14}}) {
    const Plan plan = make_plan(uniform_chain(length), {Goal::Kind::kBudget, slots * kMiB});
    const int fewest = fewest_chain_replays(length, slots);
    EXPECT_LE(plan.peak_bytes, slots * kMiB) << length << " in " << slots;
    EXPECT_GE(plan.replay_seconds, fewest) << length << " in " << slots;
    EXPECT_LE(plan.replay_seconds, 1.05 * fewest) << length << " in " << slots;
  }
}

TEST(Planner, KeepsEachBlocksInputAndSkipsItsLastProduct) {
  const Trace trace = vit();
  const Goal goal = share_of_plain(trace, 0.2);
  const Plan plan = make_plan(trace, goal);
  EXPECT_LE(plan.peak_bytes, goal.budget_bytes);
  EXPECT_LE(plan.replay_seconds, 0.6 * forward_seconds(trace));
  for (int block = 0; block < 12; ++block) {
    EXPECT_FALSE(plan.evict[trace.ops[13 + 13 * block].outputs[0]]) << block;
  }
}

TEST(Planner, RecomputesNothingAndHoldsNoMoreWherePlainFits) {
  for (const Trace& trace : {resnet50(), gpt2(), unsaved_stream(20)}) {
    const Plan plan = make_plan(trace, share_of_plain(trace, 2));
    EXPECT_EQ(plan.replay_seconds, 0);
    EXPECT_EQ(plan.peak_bytes, plain_peak_bytes(trace));
  }
}

TEST(Planner, IsNoWorseThanTheFirstStepAndForecastsItsOwn) {
  for (const Trace& trace : {vit(3), gru(20), unsaved_stream(8)}) {
    const Simulator simulator(trace);
    for (const Goal& goal : {Goal{}, Goal{Goal::Kind::kLeast}, share_of_plain(trace, 0.7), share_of_plain(trace, 0)}) {
      const Forecast first = simulator.run(goal);
      const auto plan = std::make_shared<Plan>(make_plan(trace, goal));
      EXPECT_LE(plan->peak_bytes, std::max(first.peak_bytes, goal.budget_bytes));
      if (goal.kind == Goal::Kind::kFree || goal.budget_bytes > 0) {
        EXPECT_LE(plan->replay_seconds, first.replay_seconds + 1e-9);
      }
      const Forecast second = simulator.run(goal, plan);
      EXPECT_EQ(second.peak_bytes, plan->peak_bytes);
      EXPECT_EQ(second.replay_seconds, plan->replay_seconds);
      EXPECT_FALSE(second.thrashes);
    }
  }
}

TEST(Planner, IsDeterministic) {
  const Trace trace = vit(2);
  EXPECT_EQ(make_plan(trace, share_of_plain(trace, 0.6)).evict, make_plan(trace, share_of_plain(trace, 0.6)).evict);
}

TEST(Planner, TakesBoundedWorkForFiveThousandOperators) {
  const Trace trace = vit(385);
  ASSERT_GE(trace.ops.size(), 5000U);
  const Goal goal = share_of_plain(trace, 0.2);
  const Plan plan = make_plan(trace, goal);
  EXPECT_LE(plan.peak_bytes, goal.budget_bytes);
  EXPECT_LE(plan.work, 800'000);
}

TEST(Planner, TakesAnEmptyTrace) {
  for (const Goal::Kind kind : {Goal::Kind::kFree, Goal::Kind::kBudget, Goal::Kind::kLeast}) {
    EXPECT_EQ(make_plan({}, {kind}).peak_bytes, 0);
  }
  EXPECT_LE(least_first_budget({}, {}), 2);
}

}  // namespace
}  // namespace slimgrad::detail::plan
