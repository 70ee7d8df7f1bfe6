// The scheduler's calls one by one, on programs of a few operators.
#include "plan/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "models.h"
#include "plan/planner.h"

namespace slimgrad::detail::plan {
namespace {

constexpr Goal kEvictEverything{.kind = Goal::Kind::kLeast, .evict_everything = true};

/// Every value is one MiB, and only what the scheduler holds counts.
class Program final : public Executor {
 public:
  explicit Program(const Goal& goal) : scheduler(*this, goal) {}

  [[nodiscard]] int64_t live_bytes() const override { return scheduler.held_bytes(); }
  void replay(OpId op, bool in_place) override {
    replayed.push_back(op);
    if (in_place) consuming.push_back(op);
    for (const ValueId output : scheduler.trace().ops[op].outputs) freed.erase(output);
  }
  void free(ValueId value) override { freed.insert(value); }

  ValueId run(Op op) {
    const int64_t bytes[] = {kMiB};
    return scheduler.trace().ops[scheduler.add_op(std::move(op), bytes)].outputs[0];
  }
  ValueId map(ValueId input, double seconds = 1) {
    return run({.inputs = {input}, .replayable = true, .compute_bound = seconds >= 1, .seconds = seconds});
  }
  ValueId map_source() {
    const ValueId source = scheduler.add_source();
    const ValueId result = map(source);
    scheduler.on_program_release(source);
    return result;
  }
  [[nodiscard]] OpId producer(ValueId value) const { return scheduler.trace().values[value].producer; }
  void save(ValueId value) { scheduler.save(value, producer(value)); }
  void save_and_release(ValueId value) {
    save(value);
    scheduler.on_program_release(value);
  }
  void fetch(ValueId value) { scheduler.fetch(value, producer(value)); }

  Scheduler scheduler;
  std::set<ValueId> freed;
  std::vector<OpId> replayed;
  std::vector<OpId> consuming;
};

TEST(Scheduler, EvictsOnlyWhenRoomIsShortAndTheCheapestFirst) {
  Program program({Goal::Kind::kBudget, 2 * kMiB});
  const ValueId costly = program.map_source();
  const ValueId cheap = program.map(costly, 1e-3);
  program.save_and_release(costly);
  program.save_and_release(cheap);
  EXPECT_TRUE(program.scheduler.make_room(0));
  EXPECT_TRUE(program.freed.empty());
  EXPECT_TRUE(program.scheduler.make_room(kMiB));
  EXPECT_EQ(program.freed, std::set{cheap});
  EXPECT_FALSE(program.scheduler.make_room(3 * kMiB));
}

TEST(Scheduler, NeverEvictsWhatIsPinnedSmallOrFetched) {
  Program program({Goal::Kind::kBudget, 0});
  const ValueId pinned = program.map_source();
  program.scheduler.pin(pinned);
  program.save_and_release(pinned);
  const ValueId fetched = program.map_source();
  program.save_and_release(fetched);
  program.scheduler.begin_backward();
  program.fetch(fetched);
  EXPECT_FALSE(program.scheduler.make_room(0));
  EXPECT_TRUE(program.freed.empty());

  Program small({.kind = Goal::Kind::kBudget, .min_evicted_bytes = kMiB + 1});
  small.save_and_release(small.map_source());
  EXPECT_FALSE(small.scheduler.make_room(0));
}

TEST(Scheduler, EvictsAgainWhatARetainedGraphHasFetched) {
  Program program(kEvictEverything);
  const ValueId first = program.map_source();
  const ValueId second = program.map_source();
  program.save_and_release(first);
  program.save_and_release(second);
  for (int pass = 0; pass < 2; ++pass) {
    program.scheduler.begin_backward();
    program.fetch(second);
    EXPECT_EQ(program.freed, std::set{first});
    program.fetch(first);
    EXPECT_EQ(program.freed, std::set{second});
  }
}

TEST(Scheduler, ReplaysThroughAnOverwrittenValueInPlace) {
  Program program(kEvictEverything);
  const ValueId before = program.map_source();
  ASSERT_FALSE(program.scheduler.is_relied_on(before));
  program.scheduler.discard(before);
  const ValueId after = program.run({.inputs = {before}, .overwrites = before, .replayable = true});
  program.save_and_release(after);
  EXPECT_EQ(program.freed, std::set{after});
  program.scheduler.begin_backward();
  program.fetch(after);
  EXPECT_EQ(program.replayed, (std::vector{0, 1}));
  EXPECT_EQ(program.consuming, std::vector{1});
}

TEST(Scheduler, ReliesOnAValueOnlyOnceSomethingEvictedDependsOnIt) {
  Program program(kEvictEverything);
  const ValueId opaque = program.run({});
  const ValueId result = program.map(opaque);
  program.save(result);
  EXPECT_FALSE(program.scheduler.is_relied_on(opaque));
  program.scheduler.on_program_release(result);
  EXPECT_TRUE(program.scheduler.is_relied_on(opaque));
  program.scheduler.on_program_release(opaque);
  EXPECT_EQ(program.freed, std::set{result});
  program.scheduler.on_autograd_release(result, program.producer(result));
  EXPECT_TRUE(program.freed.contains(opaque));
}

TEST(Scheduler, WithoutABudgetRecomputesOnlyCheapOperatorsOnSavedValues) {
  Program program({});
  const ValueId product = program.map_source();
  const ValueId activation = program.map(product, 1e-3);
  const ValueId unsaved_product = program.map(activation);
  const ValueId other_activation = program.map(unsaved_product, 1e-3);
  program.save_and_release(product);
  program.save_and_release(activation);
  program.scheduler.on_program_release(unsaved_product);
  program.save_and_release(other_activation);
  EXPECT_EQ(program.freed, std::set{activation});
}

TEST(Scheduler, WithoutABudgetRecomputesProductsOnlyWhereNothingCheaperSaves) {
  for (const bool saves_activations : {false, true}) {
    Program program({});
    const ValueId input = program.map_source();
    program.save_and_release(input);
    std::set<ValueId> products;
    for (int layer = 0; layer < 200; ++layer) {
      const ValueId product = program.run(
          {.inputs = {input}, .replayable = true, .compute_bound = true, .is_matrix_product = true, .seconds = 1});
      products.insert(product);
      program.save(product);
      if (saves_activations) program.save_and_release(program.map(product, 1e-3));
      program.scheduler.on_program_release(product);
    }
    const auto evicted = std::ranges::count_if(products, [&](ValueId value) { return program.freed.contains(value); });
    EXPECT_EQ(evicted > 0, !saves_activations);
    EXPECT_LE(evicted, std::ssize(products) / 5);
  }
}

TEST(Scheduler, FollowsAnExactPlanAtOnceAndAnotherWhenRoomIsShort) {
  for (const bool exact : {true, false}) {
    Program program({Goal::Kind::kBudget, 2 * kMiB});
    program.scheduler.follow(
        std::make_shared<Plan>(Plan{.treatments = {Treatment::kHold, Treatment::kRecompute, Treatment::kHold}}), exact);
    const ValueId costly = program.map_source();
    const ValueId cheap = program.map(costly, 1e-3);
    program.save_and_release(costly);
    program.save_and_release(cheap);
    EXPECT_EQ(program.freed.contains(costly), exact);
    EXPECT_TRUE(program.scheduler.make_room(kMiB));
    EXPECT_EQ(program.freed, std::set{costly});
  }
}

TEST(Scheduler, HoldsNothingAfterBackwardForALossThatLivesOn) {
  Program program({Goal::Kind::kBudget, 100 * kMiB});
  program.scheduler.follow(std::make_shared<Plan>(Plan{.treatments = std::vector(4, Treatment::kHold)}),
                           /*exact=*/true);
  const ValueId unsaved = program.run({});
  const ValueId other = program.map(unsaved);
  const ValueId saved = program.map(other);
  program.map(saved);
  program.scheduler.on_program_release(unsaved);
  program.scheduler.on_program_release(other);
  program.save_and_release(saved);
  ASSERT_EQ(program.scheduler.held_bytes(), 3 * kMiB);
  program.scheduler.begin_backward();
  program.fetch(saved);
  program.scheduler.on_autograd_release(saved, program.producer(saved));
  EXPECT_EQ(program.scheduler.held_bytes(), 0);
}

TEST(Scheduler, TheTraceKeepsWhatBackwardReadButNotWhatAFreedGraphSaved) {
  Program program({});
  const ValueId value = program.map_source();
  program.map(value);
  program.scheduler.save(value, 0);
  program.scheduler.save(value, 1);
  program.scheduler.on_autograd_release(value, 0);
  program.scheduler.on_program_release(value);
  program.scheduler.begin_backward();
  program.scheduler.fetch(value, 1);
  program.scheduler.on_autograd_release(value, 1);
  EXPECT_EQ(program.scheduler.trace().values[value].saved_by, std::vector{1});
  EXPECT_EQ(program.scheduler.trace().values[value].released, 2);
  program.scheduler.discard(0);
  EXPECT_FALSE(program.scheduler.trace().values[0].discarded) << "the source was there for all of forward";
}

TEST(Scheduler, LeavesAnAcquiredValueToTheProgramUntilItsNextRelease) {
  Program program(kEvictEverything);
  const ValueId value = program.map_source();
  program.save_and_release(value);
  program.scheduler.begin_backward();
  program.fetch(value);
  ASSERT_EQ(program.scheduler.held_bytes(), kMiB);
  program.scheduler.on_program_acquire(value);
  program.scheduler.on_autograd_release(value, 0);
  EXPECT_EQ(program.scheduler.held_bytes(), 0);
  EXPECT_FALSE(program.freed.contains(value));

  program.scheduler.save(value, program.producer(program.map(value)));
  program.scheduler.on_program_release(value);
  EXPECT_TRUE(program.freed.contains(value));
  EXPECT_EQ(program.scheduler.trace().values[value].released, 1);
  program.scheduler.fetch(value, 1);
  EXPECT_EQ(program.replayed, (std::vector{0, 0}));
}

TEST(Scheduler, ForeseesWhetherBackwardFits) {
  Program program({Goal::Kind::kBudget, 4 * kMiB});
  program.save_and_release(program.map_source());
  program.save_and_release(program.map_source());
  program.scheduler.baseline(1).backward_bytes = 3 * kMiB;
  EXPECT_TRUE(program.scheduler.backward_fits());
  program.scheduler.baseline(1).backward_bytes = 3 * kMiB + 1;
  EXPECT_FALSE(program.scheduler.backward_fits());
  EXPECT_TRUE(program.freed.empty());
}

TEST(Scheduler, ChecksTheBudgetInLinearTimeOverManyCalls) {
  const auto work = [](int calls) {
    Program program({Goal::Kind::kBudget, calls / 4 * kMiB});
    int last_checked = 0;
    for (int call = 1; call <= calls; ++call) {
      program.scheduler.make_room(kMiB);
      program.save_and_release(program.map_source());
      if (program.scheduler.is_budget_check_due()) {
        EXPECT_TRUE(program.scheduler.backward_fits());
        last_checked = call;
      }
      EXPECT_LE(call - last_checked, call <= 12 ? 0 : call / 8 + 1);
    }
    return program.scheduler.work();
  };
  EXPECT_LE(work(10'000), 13 * work(1'000));
}

TEST(Scheduler, SeldomChecksAnAmpleBudget) {
  constexpr int kCalls = 30'000;
  Program program({Goal::Kind::kBudget, 100 * kMiB * kCalls});
  int checked_ops = 0;
  for (int call = 1; call <= kCalls; ++call) {
    program.save_and_release(program.map_source());
    if (!program.scheduler.is_budget_check_due()) continue;
    EXPECT_TRUE(program.scheduler.backward_fits());
    checked_ops += call;
  }
  EXPECT_GE(checked_ops, kCalls);
  EXPECT_LE(checked_ops, 3 * kCalls);
  program.run({.baseline = {.forward_bytes = 10 * kMiB * kCalls}});
  EXPECT_TRUE(program.scheduler.is_budget_check_due());
}

TEST(Scheduler, ChecksTheBudgetAtOnceAfterALargeCallOrALowerBudget) {
  Program program({Goal::Kind::kBudget, 1000 * kMiB});
  for (int call = 0; call < 100; ++call) program.save_and_release(program.map_source());
  const auto check_until_not_due = [&] {
    while (program.scheduler.is_budget_check_due()) ASSERT_TRUE(program.scheduler.backward_fits());
  };
  check_until_not_due();
  program.run({.baseline = {.forward_bytes = 50 * kMiB}});
  EXPECT_TRUE(program.scheduler.is_budget_check_due());
  check_until_not_due();
  program.scheduler.set_goal({Goal::Kind::kBudget, 500 * kMiB});
  EXPECT_TRUE(program.scheduler.is_budget_check_due());
}

TEST(Scheduler, EvictsAnAnchorLastUnlessItAnchorsNoMoreThanItself) {
  Program program({Goal::Kind::kBudget, 8 * kMiB});
  const auto anchor_of = [&](int dependents) {
    const ValueId anchor = program.run({.baseline = {.forward_bytes = kMiB}});
    for (int i = 0; i < dependents; ++i) program.save_and_release(program.map(anchor));
    program.scheduler.on_program_release(anchor);
    return anchor;
  };
  EXPECT_TRUE(program.freed.contains(anchor_of(1)));
  const ValueId anchor = anchor_of(3);
  EXPECT_EQ(program.scheduler.held_bytes(), 4 * kMiB);  // no more than the four saved values
  EXPECT_TRUE(program.scheduler.make_room(6 * kMiB));
  EXPECT_FALSE(program.freed.contains(anchor));
}

TEST(Scheduler, CatchesUpWithAValueWhoseReplayHasNoRoomInBackward) {
  Program program({Goal::Kind::kBudget, 8 * kMiB});
  const ValueId source = program.scheduler.add_source();
  const ValueId wide = program.run({.inputs = {source}, .replayable = true, .seconds = 1, .workspace_bytes = 5 * kMiB});
  program.scheduler.on_program_release(source);
  program.save_and_release(wide);
  program.run({});
  ASSERT_TRUE(program.scheduler.make_room(8 * kMiB));
  program.scheduler.baseline(program.producer(wide)) = {6 * kMiB, 4 * kMiB, 5 * kMiB};
  EXPECT_FALSE(program.scheduler.backward_fits());
  EXPECT_TRUE(program.scheduler.catch_up());
  EXPECT_EQ(program.replayed, std::vector{program.producer(wide)});
  EXPECT_TRUE(program.scheduler.backward_fits());
}

TEST(Scheduler, ForeseesASecondBackward) {
  Program program({Goal::Kind::kBudget, 8 * kMiB});
  const ValueId value = program.map_source();
  program.save_and_release(value);
  program.scheduler.baseline(program.producer(value)).backward_bytes = 5 * kMiB;
  program.scheduler.set_backwards({.repeat = true, .later_bytes = {2 * kMiB}});
  EXPECT_TRUE(program.scheduler.backward_fits());
  program.scheduler.set_backwards({.repeat = true, .later_bytes = {3 * kMiB}});
  EXPECT_FALSE(program.scheduler.backward_fits());
}

TEST(Scheduler, RecordsTheSizeOfASourceButNeverCountsItAsHeld) {
  Program program({Goal::Kind::kBudget, 0});
  const ValueId weight = program.scheduler.add_source(8 * kMiB);
  program.scheduler.save(weight, program.producer(program.map(weight)));
  program.scheduler.on_program_release(weight);
  EXPECT_EQ(program.scheduler.trace().values[weight].source_bytes, 8 * kMiB);
  EXPECT_TRUE(program.scheduler.make_room(0));
}

/// Runs a trace through a Scheduler as the tape would on the CPU: unlike in the simulator, memory grows in several
/// allocations an operator, each of which makes room.
class Rerun final : public Executor {
 public:
  Rerun(const Trace& trace, const Goal& goal) : scheduler_(*this, goal) {
    std::vector<std::vector<ValueId>> released(trace.ops.size() + 1);
    std::vector<std::vector<ValueId>> saved(trace.ops.size());
    for (ValueId value = 0; value < std::ssize(trace.values); ++value) {
      if (trace.values[value].producer == kNone) scheduler_.add_source();
      if (trace.values[value].released != kNever) released[trace.values[value].released].push_back(value);
      for (const OpId by : trace.values[value].saved_by) saved[by].push_back(value);
    }
    for (OpId id = 0; id < std::ssize(trace.ops); ++id) {
      const Op& op = trace.ops[id];
      for (const ValueId value : released[id]) {
        value == op.overwrites && !scheduler_.is_relied_on(value) ? scheduler_.discard(value)
                                                                  : scheduler_.on_program_release(value);
      }
      allocate_up_to(op.baseline.forward_bytes);
      std::vector<int64_t> bytes(op.outputs.size());
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = trace.values[op.outputs[i]].bytes;
      scheduler_.add_op(op, bytes);
      for (const ValueId value : saved[id]) scheduler_.save(value, id);
    }
    for (const ValueId value : released.back()) scheduler_.on_program_release(value);
    backward_fits = scheduler_.backward_fits();
    scheduler_.begin_backward();
    for (auto id = static_cast<OpId>(trace.ops.size()) - 1; id >= 0; --id) {
      allocate_up_to(trace.ops[id].baseline.waiting_bytes);
      for (const ValueId value : saved[id]) scheduler_.fetch(value, id);
      allocate_up_to(trace.ops[id].baseline.backward_bytes);
      for (const ValueId value : saved[id]) scheduler_.on_autograd_release(value, id);
    }
  }

  [[nodiscard]] int64_t live_bytes() const override { return baseline_bytes_ + scheduler_.held_bytes(); }
  void replay(OpId op, bool in_place) override {
    const int64_t before = baseline_bytes_;
    allocate_up_to(before + replay_bytes(scheduler_.trace(), op, in_place));
    baseline_bytes_ = before;
    replay_seconds += scheduler_.trace().ops[op].seconds;
  }
  void free(ValueId /*value*/) override {}

  bool backward_fits = false;
  int64_t peak_bytes = 0;
  double replay_seconds = 0;

 private:
  void allocate_up_to(int64_t bytes) {
    for (const int64_t level : {std::min(bytes, (baseline_bytes_ + bytes) / 2), bytes}) {
      baseline_bytes_ = std::min(baseline_bytes_, level);
      scheduler_.make_room(level - baseline_bytes_);
      baseline_bytes_ = level;
      peak_bytes = std::max(peak_bytes, live_bytes());
    }
  }

  Scheduler scheduler_;
  int64_t baseline_bytes_ = 0;
};

TEST(Scheduler, MeetsTheLeastFirstBudgetAndEveryOneAbove) {
  for (const Trace& trace : {resnet50(), vit(), gpt2(), gru(40), unsaved_stream(20), uniform_chain(400)}) {
    const int64_t least = least_first_budget(trace, {});
    EXPECT_LT(least, plain_peak_bytes(trace) * 7 / 10);
    for (int64_t budget = least; budget < 2 * least; budget += budget / 16) {
      const Rerun step(trace, {Goal::Kind::kBudget, budget});
      EXPECT_TRUE(step.backward_fits) << budget;
      EXPECT_LE(step.peak_bytes, budget);
      EXPECT_LE(step.replay_seconds, 3 * forward_seconds(trace));
    }
    EXPECT_FALSE(Rerun(trace, {Goal::Kind::kBudget, least / 2}).backward_fits);
  }
}

}  // namespace
}  // namespace slimgrad::detail::plan
