// The scheduler's invariant, on random graphs with calls in every order that the tape can make them.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <stdexcept>

#include "plan/planner.h"
#include "plan/scheduler.h"

namespace slimgrad::detail::plan {
namespace {

struct ReplayFailure : std::runtime_error {
  ReplayFailure() : std::runtime_error("a replay failed") {}
};

/// Plays the program and the tape, and keeps a shadow of each value's state to check the scheduler against.
class RandomStep final : public Executor {
 public:
  explicit RandomStep(unsigned seed) : random_(seed), goal_(random_goal()), scheduler_(*this, goal_) {
    if (!one_in(3)) return;
    auto nonsense = std::make_shared<Plan>();
    for (int i = below(120); i > 0; --i)
      nonsense->treatments.push_back(one_in(2) ? static_cast<Treatment>(1 + below(3)) : Treatment::kHold);
    nonsense->target_bytes = below(40'000);
    scheduler_.follow(nonsense, one_in(2));
  }

  void run() {
    for (int round = 1 + below(2); round > 0; --round) {
      for (int i = below(40); i >= 0; --i) forward();
      while (one_in(2)) backward(/*retain=*/one_in(2), /*stop=*/below(op_count()), /*create_graph=*/one_in(3));
    }
    backward(/*retain=*/false, /*stop=*/0, /*create_graph=*/false);
    for (ValueId value = 0; value < value_count(); ++value) on_program_release(value);
    check();
    EXPECT_EQ(std::ranges::count_if(shadows_, &Shadow::held), 0) << "something leaked";
    EXPECT_EQ(std::ranges::count_if(shadows_, &Shadow::stored), 0) << "a copy leaked";
  }

  [[nodiscard]] int replays() const { return replays_; }
  [[nodiscard]] int acquires() const { return acquires_; }
  [[nodiscard]] int loads() const { return loads_; }
  [[nodiscard]] const Trace& trace() const { return scheduler_.trace(); }
  [[nodiscard]] const Goal& goal() const { return goal_; }

  [[nodiscard]] int64_t live_bytes() const override {
    int64_t bytes = 0;
    for (const Shadow& shadow : shadows_) bytes += shadow.held || shadow.in_program ? shadow.bytes : 0;
    return bytes;
  }

  void replay(OpId id, bool in_place) override {
    const Op& op = trace().ops[id];
    const auto expect_inputs = [&] {
      for (const ValueId input : op.inputs)
        EXPECT_TRUE(shadows_[input].held) << "operator " << id << " reads " << input;
    };
    EXPECT_TRUE(op.replayable);
    expect_inputs();
    scheduler_.make_room(below(20'000));
    expect_inputs();
    if (in_place) {
      Shadow& consumed = shadows_[op.overwrites];
      EXPECT_TRUE(consumed.saves == 0 && !consumed.in_program);
      consumed.held = false;
    }
    if (one_in(30)) throw ReplayFailure();
    for (const ValueId output : op.outputs) shadows_[output].held = true;
    ++replays_;
  }

  void free(ValueId value) override {
    Shadow& shadow = shadows_[value];
    EXPECT_TRUE(shadow.held) << value;
    EXPECT_FALSE(shadow.fetched) << value;
    EXPECT_FALSE(shadow.acquired && shadow.in_program) << value;
    EXPECT_FALSE(shadow.saves > 0 && (shadow.pinned || shadow.in_program)) << value;
    shadow.held = false;
    if (shadow.saves > 0) {
      EXPECT_TRUE(availability()[value]) << value;
    }
  }

  bool store(ValueId value) override {
    Shadow& shadow = shadows_[value];
    EXPECT_TRUE(shadow.held && !shadow.stored && !shadow.in_program && !is_source(value)) << value;
    shadow.stored = !one_in(40);
    return shadow.stored;
  }

  void unstore(ValueId value) override { EXPECT_TRUE(std::exchange(shadows_[value].stored, false)) << value; }

  void load(ValueId value, int64_t /*level_bytes*/) override {
    scheduler_.make_room(below(20'000));
    EXPECT_TRUE(shadows_[value].stored && !shadows_[value].held) << value;
    if (one_in(30)) throw ReplayFailure();
    shadows_[value].held = true;
    ++loads_;
  }

 private:
  struct Shadow {
    int64_t bytes = 0;
    bool held = true;
    bool stored = false;
    bool in_program = true;
    bool acquired = false;
    bool pinned = false;
    bool fetched = false;
    int saves = 0;
  };

  int below(int bound) { return static_cast<int>(random_() % static_cast<unsigned>(bound)); }
  bool one_in(int times) { return below(times) == 0; }
  [[nodiscard]] ValueId value_count() const { return static_cast<ValueId>(shadows_.size()); }
  [[nodiscard]] OpId op_count() const { return static_cast<OpId>(saved_.size()); }
  [[nodiscard]] bool is_source(ValueId value) const { return trace().values[value].producer == kNone; }

  Goal random_goal() {
    Goal goal{static_cast<Goal::Kind>(below(3)), below(60'000), one_in(2) ? 0 : 1024, one_in(4)};
    if (goal.kind != Goal::Kind::kFree && one_in(2)) goal.offload = {1e-9 * below(100), below(100'000)};
    return goal;
  }

  [[nodiscard]] std::vector<bool> availability() const {
    std::vector<bool> available;
    for (ValueId value = 0; value < value_count(); ++value) {
      bool recomputable = !is_source(value) && trace().ops[trace().values[value].producer].replayable;
      if (recomputable) {
        const Op& op = trace().ops[trace().values[value].producer];
        recomputable = std::ranges::all_of(op.inputs, [&](ValueId input) { return available[input]; });
      }
      available.push_back(recomputable || shadows_[value].stored || shadows_[value].held);
    }
    return available;
  }

  void check() {
    const std::vector<bool> available = availability();
    int64_t held_bytes = 0;
    for (ValueId value = 0; value < value_count(); ++value) {
      const Shadow& shadow = shadows_[value];
      ASSERT_TRUE(shadow.saves == 0 || available[value]) << value << " is saved and lost";
      ASSERT_TRUE(!available[value] || scheduler_.is_available(value)) << value;
      if (shadow.held && !shadow.in_program) held_bytes += shadow.bytes;
    }
    ASSERT_EQ(scheduler_.held_bytes(), held_bytes);
  }

  OpId add_op(Op op, const std::vector<int64_t>& bytes) {
    op.compute_bound = one_in(4);
    op.seconds = op.compute_bound ? 1e-2 : 1e-6 * below(100);
    op.baseline = {below(20'000), below(10'000), 10'000 + below(10'000)};
    saved_.emplace_back();
    const OpId id = scheduler_.add_op(std::move(op), bytes);
    for (const int64_t size : bytes) shadows_.push_back({.bytes = size, .held = goal_.kind != Goal::Kind::kFree});
    return id;
  }

  void save(ValueId value, OpId by) {
    shadows_[value].held = true;
    ++shadows_[value].saves;
    saved_[by].push_back(value);
    scheduler_.save(value, by);
  }

  void release_saves(OpId by) {
    for (const ValueId value : std::exchange(saved_[by], {})) {
      --shadows_[value].saves;
      shadows_[value].fetched = false;
      scheduler_.on_autograd_release(value, by);
    }
  }

  void on_program_release(ValueId value) {
    if (std::exchange(shadows_[value].in_program, false)) scheduler_.on_program_release(value);
  }

  void on_program_acquire(ValueId value) {
    if (!std::exchange(shadows_[value].in_program, true)) {
      shadows_[value].acquired = true;
      ++acquires_;
    }
    scheduler_.on_program_acquire(value);
  }

  void overwrite(ValueId value) {
    if (scheduler_.is_relied_on(value)) return on_program_release(value);
    shadows_[value].held = shadows_[value].in_program = false;
    scheduler_.discard(value);
  }

  void forward() {
    std::vector<ValueId> inputs;
    for (ValueId value = value_count() - 1; value >= 0; --value) {
      if (one_in(4)) on_program_release(value);
    }
    for (ValueId value = value_count() - 1; value >= 0 && inputs.size() < 2; --value) {
      if (is_source(value) ? shadows_[value].held && one_in(8) : shadows_[value].in_program && !one_in(3)) {
        inputs.push_back(value);
      }
    }
    scheduler_.make_room(below(8'000));

    Op op{.replayable = !one_in(8)};
    std::vector<int64_t> bytes{512U << static_cast<unsigned>(below(5))};
    if (one_in(5)) bytes.push_back(below(2) * int64_t{64});
    if (!inputs.empty() && !is_source(inputs[0]) && one_in(4)) {
      op.overwrites = inputs[0];
      bytes[0] = shadows_[inputs[0]].bytes;
      overwrite(inputs[0]);
    }
    const ValueId source = one_in(3) ? scheduler_.add_source() : kNone;
    if (source != kNone) {
      shadows_.emplace_back();
      inputs.push_back(source);
    }
    if (op.replayable) op.inputs = inputs;
    const OpId id = add_op(op, bytes);
    for (const ValueId input : inputs) {
      if (shadows_[input].in_program && one_in(2)) save(input, id);
    }
    for (const ValueId output : trace().ops[id].outputs) {
      if (one_in(3)) save(output, one_in(8) ? below(op_count()) : id);
      if (one_in(20)) {
        shadows_[output].pinned = true;
        scheduler_.pin(output);
      }
    }
    if (source != kNone) on_program_release(source);
    if (one_in(15)) release_saves(below(op_count()));
    if (one_in(60)) {
      goal_ = {Goal::Kind::kBudget, below(30'000)};
      scheduler_.set_goal(goal_);
    }
    check();
  }

  void backward(bool retain, OpId stop, bool create_graph) {
    std::ignore = scheduler_.backward_fits();
    scheduler_.begin_backward();
    for (OpId op = op_count() - 1; op >= stop; --op) {
      if (stop > 0 && one_in(6)) continue;
      if (!saved_[op].empty()) {
        for (Shadow& shadow : shadows_) shadow.fetched = false;
      }
      for (const ValueId value : saved_[op]) fetch(value, op);
      const std::vector<ValueId> unpacked = create_graph || one_in(8) ? saved_[op] : std::vector<ValueId>();
      for (const ValueId value : unpacked) on_program_acquire(value);
      scheduler_.make_room(below(20'000));
      if (one_in(4)) on_program_release(below(value_count()));
      if (create_graph && op_count() < 150) {
        for (int i = below(3); i > 0; --i) forward();
        if (one_in(2)) scheduler_.begin_backward();
      }
      if (!retain) release_saves(op);
      for (const ValueId value : unpacked) {  // A custom backward may write to what it saved.
        if (!shadows_[value].in_program || is_source(value) || !one_in(3)) continue;
        overwrite(value);
        scheduler_.forget_discarded();
      }
      check();
    }
  }

  void fetch(ValueId value, OpId by) {
    while (true) {
      try {
        scheduler_.fetch(value, by);
        break;
      } catch (const ReplayFailure&) {
        check();
      }
    }
    EXPECT_TRUE(shadows_[value].held) << value;
    shadows_[value].fetched = true;
  }

  std::mt19937 random_;
  Goal goal_;
  Scheduler scheduler_;
  std::vector<Shadow> shadows_;
  std::vector<std::vector<ValueId>> saved_;
  int replays_ = 0;
  int loads_ = 0;
  int acquires_ = 0;
};

TEST(RandomSteps, EverySavedValueComesBackAndNothingLeaks) {
  int replays = 0;
  int loads = 0;
  int acquires = 0;
  for (unsigned seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomStep step(seed);
    step.run();
    replays += step.replays();
    loads += step.loads();
    acquires += step.acquires();
  }
  EXPECT_GT(replays, 5000);
  EXPECT_GT(loads, 1000);
  EXPECT_GT(acquires, 5000);
}

TEST(RandomSteps, TheirTracesCanBePlanned) {
  for (unsigned seed = 0; seed < 30 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomStep step(seed);
    step.run();
    EXPECT_GT(make_plan(step.trace(), step.goal()).peak_bytes, 0);
    const Goal least{Goal::Kind::kBudget, least_first_budget(step.trace(), {})};
    EXPECT_LE(make_plan(step.trace(), least).peak_bytes, least.budget_bytes);
  }
}

}  // namespace
}  // namespace slimgrad::detail::plan
