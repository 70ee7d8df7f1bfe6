// A backward with `create_graph=True`, which appends operators to the trace, and then a backward over all of it.
#include <gtest/gtest.h>

#include <algorithm>

#include "models.h"
#include "plan/scheduler.h"

namespace slimgrad::detail::plan {
namespace {

/// A gradient penalty on a chain of layers. Each operator takes a second, makes one MiB and saves its inputs.
class GradientPenalty final : public Executor {
 public:
  GradientPenalty(int layers, const Goal& goal) : scheduler(*this, goal) {
    ValueId last = scheduler.add_source();
    program_bytes_ = kMiB;
    for (int layer = 0; layer < layers; ++layer) last = run({last});

    for (OpId op = layers - 1; op >= 0; --op) {
      scheduler.begin_backward();
      const ValueId input = scheduler.trace().ops[op].inputs[0];
      scheduler.fetch(input, op);
      scheduler.on_program_acquire(input);
      program_bytes_ += kMiB;
      last = run({last, input});
    }
    scheduler.on_program_release(last);

    backward_fits = scheduler.backward_fits();
    scheduler.begin_backward();
    for (auto op = static_cast<OpId>(scheduler.trace().ops.size()) - 1; op >= 0; --op) {
      for (const ValueId input : scheduler.trace().ops[op].inputs) scheduler.fetch(input, op);
      allocate(kMiB);
      for (const ValueId input : scheduler.trace().ops[op].inputs) scheduler.on_autograd_release(input, op);
    }
  }

  [[nodiscard]] int64_t live_bytes() const override { return program_bytes_ + scheduler.held_bytes(); }
  void replay(OpId op, bool /*in_place*/) override {
    allocate(kMiB);
    ++replays;
    if (scheduler.trace().ops[op].inputs.size() > 1) ++gradient_replays;
  }
  void free(ValueId /*value*/) override {}

  Scheduler scheduler;
  bool backward_fits = false;
  int64_t peak_bytes = 0;
  int replays = 0;
  int gradient_replays = 0;

 private:
  void allocate(int64_t bytes) {
    scheduler.make_room(bytes);
    peak_bytes = std::max(peak_bytes, live_bytes() + bytes);
  }

  /// The program lets go of the inputs afterwards, and keeps the result.
  ValueId run(const std::vector<ValueId>& inputs) {
    allocate(kMiB);
    const int64_t bytes[] = {kMiB};
    const OpId op = scheduler.add_op({.inputs = inputs,
                                      .replayable = true,
                                      .compute_bound = true,
                                      .seconds = 1,
                                      .baseline = {program_bytes_ + kMiB, kMiB, 2 * kMiB}},
                                     bytes);
    program_bytes_ = kMiB;
    for (const ValueId input : inputs) scheduler.save(input, op);
    for (const ValueId input : inputs) scheduler.on_program_release(input);
    return scheduler.trace().ops[op].outputs[0];
  }

  int64_t program_bytes_ = 0;
};

TEST(CreateGraph, MeetsABudgetByReplayingOldAndNewOperators) {
  for (const auto& [layers, slots] : {std::pair{20, 20}, {100, 100}, {100, 40}, {1000, 400}}) {
    const GradientPenalty step(layers, {Goal::Kind::kBudget, slots * kMiB});
    EXPECT_TRUE(step.backward_fits) << layers << " in " << slots;
    EXPECT_LE(step.peak_bytes, slots * kMiB) << layers << " in " << slots;
    EXPECT_GT(step.gradient_replays, 0);
    EXPECT_GT(step.replays, step.gradient_replays);
    EXPECT_LE(step.replays, 3 * 2 * layers);
    EXPECT_EQ(step.scheduler.held_bytes(), 0);
  }
}

TEST(CreateGraph, DoesNotCountEarlierPassesAsThrashing) {
  // The two backwards together replay more than three times the 2,000 operators, but neither does alone.
  const GradientPenalty step(1000, {Goal::Kind::kBudget, 300 * kMiB});
  EXPECT_TRUE(step.backward_fits);
  EXPECT_LE(step.peak_bytes, 300 * kMiB);
  EXPECT_GT(step.replays, 3 * 2000);
}

TEST(CreateGraph, TakesLinearWork) {
  for (const double share : {4.0, 0.5, 0.1, 0.0}) {
    const auto work = [&](int layers) {
      const Goal goal{Goal::Kind::kBudget, static_cast<int64_t>(share * layers) * kMiB};
      return GradientPenalty(layers, goal).scheduler.work();
    };
    EXPECT_LE(work(10'000), 13 * work(1'000)) << share;
  }
}

}  // namespace
}  // namespace slimgrad::detail::plan
