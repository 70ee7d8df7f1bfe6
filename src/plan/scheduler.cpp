#include "plan/scheduler.h"

#include <algorithm>
#include <utility>

#include "plan/evictor.h"
#include "plan/planner.h"
#include "plan/simulator.h"

namespace slimgrad::detail::plan {
namespace {

// A forecast takes time linear in the trace. Repeating one only after growth by a fixed share keeps the total linear.
constexpr double kGrowthBetweenForecasts = 0.125;
// Checking a step with this many operators is slow. After its first checks, and while it takes less than this share of
// its budget, it is checked only when it has doubled.
constexpr OpId kManyOps = 2048;
constexpr int64_t kEagerChecks = 16;
constexpr double kAmplePressure = 0.0625;

}  // namespace

struct Scheduler::State {
  State(Executor& executor, const Goal& goal) : evictor(trace, executor, goal) {}

  [[nodiscard]] OpId now() const { return static_cast<OpId>(trace.ops.size()); }

  /// Rises with all that makes a budget harder to meet.
  [[nodiscard]] double memory_pressure() const {
    const int64_t bytes = evictor.liveness().saved_bytes() + evictor.forward_peak_bytes();
    return static_cast<double>(bytes) / static_cast<double>(std::max<int64_t>(evictor.goal().budget_bytes, 1));
  }

  Trace trace;
  Evictor evictor;
  bool in_backward = false;
  OpId ops_when_target_chosen = 0;
  MemoryTarget target;
  int64_t forecast_work = 0;
  int64_t checked_ops = 0;  ///< Summed over all calls of `backward_fits`.
  int64_t check_count = 0;
  OpId ops_at_last_check = 0;
  double highest_checked_pressure = 0;
};

Scheduler::Scheduler(Executor& executor, const Goal& goal) : state_(std::make_unique<State>(executor, goal)) {}

Scheduler::~Scheduler() = default;

void Scheduler::set_goal(const Goal& goal) {
  if (goal != state_->evictor.goal()) state_->ops_when_target_chosen = 0;
  state_->evictor.set_goal(goal);
}

void Scheduler::follow(std::shared_ptr<const Plan> plan, bool exact) {
  state_->evictor.follow(std::move(plan), exact);
}

ValueId Scheduler::add_source(int64_t bytes) {
  state_->trace.values.push_back({.source_bytes = bytes});
  state_->evictor.add_source();
  return static_cast<ValueId>(state_->trace.values.size()) - 1;
}

ValueId Scheduler::add_copy(int64_t bytes) {
  const ValueId id = static_cast<ValueId>(state_->trace.values.size());
  state_->trace.values.push_back({.bytes = bytes});
  state_->evictor.add_source();
  return id;
}

OpId Scheduler::add_op(Op op, std::span<const int64_t> output_bytes) {
  Trace& trace = state_->trace;
  const OpId id = state_->now();
  op.outputs.clear();
  op.outputs.reserve(output_bytes.size());
  for (const int64_t bytes : output_bytes) {
    op.outputs.push_back(static_cast<ValueId>(trace.values.size()));
    trace.values.push_back({.bytes = bytes, .producer = id});
  }
  trace.ops.push_back(std::move(op));
  state_->in_backward = false;
  state_->evictor.add_op();
  return id;
}

void Scheduler::save(ValueId value, OpId by) {
  state_->trace.values[value].saved_by.push_back(by);
  state_->evictor.save(value, by);
}

void Scheduler::on_program_release(ValueId value) {
  OpId& released = state_->trace.values[value].released;
  released = std::min(released, state_->now());
  state_->evictor.on_program_release(value);
}

void Scheduler::on_program_acquire(ValueId value) {
  state_->evictor.on_program_acquire(value);
}

void Scheduler::pin(ValueId value) {
  state_->trace.values[value].pinned = true;
}

bool Scheduler::is_relied_on(ValueId value) const {
  return state_->evictor.is_relied_on(value);
}

void Scheduler::discard(ValueId value) {
  Value& entry = state_->trace.values[value];
  if (entry.released == kNever) {  // A source can be discarded long after its release.
    entry.released = state_->now();
    entry.discarded = true;
  }
  state_->evictor.discard(value);
}

void Scheduler::forget_discarded() {
  state_->evictor.forget_discarded();
}

bool Scheduler::make_room(int64_t incoming_bytes, bool is_for_probe) {
  return state_->evictor.make_room(incoming_bytes, is_for_probe);
}

void Scheduler::evict_unsaved() {
  state_->evictor.evict_unsaved();
}

void Scheduler::assume_released(std::span<const ValueId> values) {
  Trace& trace = state_->trace;
  for (const ValueId value : trace.leaving) {
    if (state_->evictor.liveness()[value].in_program) trace.values[value].released = kNever;
  }
  trace.leaving.clear();
  for (const ValueId value : values) {
    if (trace.values[value].released != kNever) continue;
    trace.values[value].released = state_->now();
    trace.leaving.push_back(value);
  }
}

bool Scheduler::catch_up() {
  Evictor& evictor = state_->evictor;
  const int64_t budget_bytes = evictor.settings().target_bytes;
  if (!evictor.settings().budget_bytes || evictor.follows_exact_plan() || trace().has_sharded_sources) return false;
  if (backward_floor_bytes(evictor.liveness()) > budget_bytes) return false;
  Goal goal = evictor.goal();
  for (const Goal::Kind kind : {Goal::Kind::kBudget, Goal::Kind::kLeast}) {
    goal.kind = kind;
    const Plan plan = make_plan(trace(), goal);
    if (fits_after_catching_up(evictor, plan, evictor.executor().live_bytes() - held_bytes())) {
      evictor.catch_up(plan);
      return true;
    }
    if (plan.peak_bytes > budget_bytes) break;  // it is the plan with the least memory already
  }
  return false;
}

void Scheduler::begin_backward() {
  State& state = *state_;
  state.in_backward = true;
  // With create_graph=True this is called again for every node, since each one appends operators.
  if (state.now() > state.ops_when_target_chosen + share_of(state.ops_when_target_chosen, kGrowthBetweenForecasts)) {
    state.forecast_work += state.now();
    const Goal& goal = state.evictor.goal();
    if (goal.kind == Goal::Kind::kFree ||
        (goal.kind == Goal::Kind::kBudget && peak_without_evictions(state.trace) <= goal.budget_bytes)) {
      state.evictor.evict_unsaved(/*only_unwanted=*/true);  // no replay will want these, and plain PyTorch frees them
    }
    state.target = choose_backward_target(state.evictor);
    state.ops_when_target_chosen = state.now();
  }
  state.evictor.begin_backward(state.target);
}

void Scheduler::begin_later_backward() {
  Evictor& evictor = state_->evictor;
  // A forecast before each of many backwards would make the step quadratic, so the second stands for the rest.
  if (evictor.is_in_first_pass() && evictor.settings().budget_bytes && trace().backwards.repeat) {
    evictor.aim_at(target_for_second_pass(evictor));
  }
  evictor.begin_pass();
}

std::vector<bool> Scheduler::left_behind() const {
  std::vector<bool> flags(state_->now());
  for (OpId op = 0; op < state_->now(); ++op) flags[op] = state_->evictor.has_left_behind(op);
  return flags;
}

void Scheduler::fetch(ValueId value, OpId by, int64_t taken_bytes) {
  state_->in_backward = true;
  state_->evictor.fetch(value, by, taken_bytes);
}

void Scheduler::end_node() {
  state_->evictor.end_node();
}

void Scheduler::on_autograd_release(ValueId value, OpId by) {
  // A graph that is freed without a backward leaves no saves in the trace, so that no plan provides for them.
  if (!state_->in_backward && !state_->evictor.has_fetched(by)) {
    std::vector<OpId>& saved_by = state_->trace.values[value].saved_by;
    const auto entry = std::find(saved_by.rbegin(), saved_by.rend(), by);
    if (entry != saved_by.rend()) saved_by.erase(std::next(entry).base());
  }
  state_->evictor.on_autograd_release(value, by);
}

const Trace& Scheduler::trace() const {
  return state_->trace;
}

Baseline& Scheduler::baseline(OpId op) {
  return state_->trace.ops[op].baseline;
}

void Scheduler::set_backwards(Backwards backwards) {
  state_->trace.backwards = std::move(backwards);
}

void Scheduler::note_sharded_sources() {
  state_->trace.has_sharded_sources = true;
}

bool Scheduler::has_passed_saves() const {
  return state_->evictor.has_passed_saves();
}

bool Scheduler::is_needed(ValueId value) const {
  return state_->evictor.liveness()[value].needed;
}

bool Scheduler::is_available(ValueId value) const {
  return state_->evictor.liveness().is_available(value);
}

bool Scheduler::is_awaited(ValueId value) const {
  const Liveness::ValueState& state = state_->evictor.liveness()[value];
  return state.wanted() && !state.held;
}

int64_t Scheduler::held_bytes() const {
  return state_->evictor.liveness().held_bytes();
}

int64_t Scheduler::missing_bytes() const {
  return state_->evictor.liveness().missing_bytes();
}

bool Scheduler::backward_fits() const {
  State& state = *state_;
  ++state.check_count;
  state.ops_at_last_check = state.now();
  state.checked_ops += state.now();
  state.highest_checked_pressure = std::max(state.highest_checked_pressure, state.memory_pressure());
  const Policy::Settings& settings = state.evictor.settings();
  return !settings.budget_bytes || target_within(state.evictor, settings.target_bytes);
}

bool Scheduler::is_budget_check_due() const {
  const State& state = *state_;
  if (state.now() >= kManyOps && state.check_count >= kEagerChecks && state.memory_pressure() < kAmplePressure) {
    return state.now() / 2 >= state.ops_at_last_check;
  }
  return share_of(state.checked_ops, kGrowthBetweenForecasts) <= state.now() ||
         state.memory_pressure() > (1 + kGrowthBetweenForecasts) * state.highest_checked_pressure;
}

int64_t Scheduler::work() const {
  return state_->evictor.work() + state_->forecast_work + state_->checked_ops;
}

}  // namespace slimgrad::detail::plan
