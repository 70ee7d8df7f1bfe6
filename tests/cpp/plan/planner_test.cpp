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
  const auto plan = std::make_shared<Plan>(Plan{.treatments = std::vector<Treatment>(trace.values.size())});
  double best = std::numeric_limits<double>::infinity();
  for (unsigned set = 0; set < 1U << trace.values.size(); ++set) {
    for (size_t value = 0; value < trace.values.size(); ++value) {
      plan->treatments[value] = (set >> value & 1U) != 0 ? Treatment::kEvict : Treatment::kHold;
    }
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

TEST(Planner, SaysHowEachValueIsEvictedAndAStepObeys) {
  const Trace trace = vit(3);
  Goal goal = share_of_plain(trace, 0.5);
  goal.offload = {.seconds_per_byte = 1 / 10e9, .capacity_bytes = kUnlimited};
  const auto plan = std::make_shared<Plan>(make_plan(trace, goal));
  const auto offloaded = [](const auto& result) { return std::ranges::count(result.treatments, Treatment::kOffload); };
  const Simulator simulator(trace);
  ASSERT_GT(offloaded(*plan), 0);
  EXPECT_EQ(offloaded(simulator.run(goal, plan)), offloaded(*plan));
  EXPECT_EQ(simulator.run(goal, plan).replay_seconds, plan->replay_seconds);

  // Each treatment is followed even where the other is faster.
  const Trace chain = uniform_chain(4);
  for (const auto& [treatment, seconds_per_byte] : {std::pair{Treatment::kOffload, 1e-6}, {Treatment::kRecompute, 0}}) {
    const Goal ample{
        .kind = Goal::Kind::kBudget, .budget_bytes = 100 * kMiB, .offload = {seconds_per_byte, 100 * kMiB}};
    const auto forced = std::make_shared<Plan>(Plan{.treatments = std::vector(chain.values.size(), Treatment::kHold)});
    forced->treatments[2] = treatment;
    EXPECT_EQ(Simulator(chain).run(ample, forced).treatments[2], treatment);
    forced->treatments[2] = Treatment::kEvict;
    EXPECT_NE(Simulator(chain).run(ample, forced).treatments[2], treatment);
  }
}

/// A chain whose operator 10 needs 40 MiB at once, or 20 or 2 as slower variants. Operator 5 has a needless variant.
Trace chain_with_variants() {
  Trace trace = uniform_chain(20);
  trace.ops[10].workspace_bytes = 38 * kMiB;
  trace.ops[10].baseline = {40 * kMiB, 0, 38 * kMiB};
  trace.variants = {
      {.op = 10, .extra_seconds = 0.5, .baseline = {2 * kMiB, 0, 0}},
      {.op = 10, .extra_seconds = 0.25, .workspace_bytes = 18 * kMiB, .baseline = {20 * kMiB, 0, 18 * kMiB}},
      {.op = 5, .extra_seconds = 0.125, .baseline = {2 * kMiB, 0, 0}}};
  return trace;
}

TEST(Planner, PicksTheFastestVariantThatTheBudgetNeeds) {
  const Trace trace = chain_with_variants();
  using Chosen = std::vector<size_t>;
  for (const auto& [slots, chosen] : {std::pair{100, Chosen{}}, {44, {}}, {35, {1}}, {19, {0}}, {8, {0}}}) {
    const Goal goal{Goal::Kind::kBudget, slots * kMiB};
    const auto plan = std::make_shared<Plan>(make_plan(trace, goal));
    EXPECT_EQ(plan->variants, chosen) << slots;
    EXPECT_LE(plan->peak_bytes, goal.budget_bytes) << slots;
    const Forecast forecast = Simulator(trace).run(goal, plan);
    EXPECT_EQ(forecast.peak_bytes, plan->peak_bytes) << slots;
    EXPECT_EQ(forecast.replay_seconds, plan->replay_seconds) << slots;
  }
  EXPECT_EQ(make_plan(trace, {Goal::Kind::kBudget, 35 * kMiB}).replay_seconds, 0.25);
  EXPECT_EQ(make_plan(trace, {}).variants, Chosen{});
  EXPECT_EQ(make_plan(trace, {Goal::Kind::kLeast}).variants, Chosen{0});
}

TEST(Planner, RecomputesNothingToGetUnderTheOptimizersPeak) {
  Trace trace = vit(3);
  const Plan least = make_plan(trace, {Goal::Kind::kLeast});
  trace.optimizer_bytes = (least.peak_bytes + plain_peak_bytes(trace)) / 2;
  const Plan halfway = make_plan(trace, {Goal::Kind::kLeast});
  EXPECT_EQ(halfway.peak_bytes, trace.optimizer_bytes);
  EXPECT_LT(halfway.replay_seconds, least.replay_seconds / 2);
  EXPECT_GE(least_first_budget(trace, {}), trace.optimizer_bytes);

  trace.optimizer_bytes = 2 * plain_peak_bytes(trace);
  const Plan above = make_plan(trace, {Goal::Kind::kLeast});
  EXPECT_EQ(above.peak_bytes, trace.optimizer_bytes);
  EXPECT_EQ(above.replay_seconds, 0);
  EXPECT_LT(make_plan(trace, {}).replay_seconds, make_plan(vit(3), {}).replay_seconds / 2);
}

TEST(Planner, ReportsTheSourcesThatAreInUseAtOnce) {
  Trace trace;
  trace.values = {{.saved_by = {1, 1}, .source_bytes = 4 * kMiB},
                  {.saved_by = {1}, .source_bytes = 2 * kMiB},
                  {.source_bytes = kMiB},
                  {.producer = 0},
                  {.producer = 1}};
  trace.ops = {{.inputs = {0, 2}, .outputs = {3}}, {.inputs = {1, 3}, .outputs = {4}}};
  const Forecast forecast = Simulator(trace).run({});
  EXPECT_EQ(forecast.source_bytes, 7 * kMiB);
  EXPECT_EQ(forecast.source_working_set_bytes, 6 * kMiB);
  EXPECT_EQ(forecast.peak_bytes, 0);
  trace.values[1].saved_by.clear();
  EXPECT_EQ(Simulator(trace).run({}).source_working_set_bytes, 5 * kMiB);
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
    EXPECT_EQ(plan.treatments[trace.ops[13 + 13 * block].outputs[0]], Treatment::kHold) << block;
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
  EXPECT_EQ(make_plan(trace, share_of_plain(trace, 0.6)).treatments,
            make_plan(trace, share_of_plain(trace, 0.6)).treatments);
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
