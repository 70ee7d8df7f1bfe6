#include "scope/step.h"

#include "scope/state.h"
#include "scope/step_lock.h"

namespace slimgrad::detail {
namespace {

// A graph is as good as gone once this little of what it saved waits: outputs that the loss didn't use keep theirs
// until the program drops them, which may be after the next forward.
constexpr int64_t kSavedPerStraggler = 4;
// A scope that stays entered while nothing is trained starts afresh after this many operators.
constexpr int64_t kMostIdleOperators = 4096;
// Likewise where forwards are dropped without a backward, and one always outlives the start of the next.
constexpr int64_t kMostDroppedOperators = 32768;
constexpr int64_t kBytesPerByteBackedOff = 8;
constexpr auto kLongestWaitForTurn = std::chrono::milliseconds(50);

}  // namespace

Step::Step(const std::shared_ptr<ScopeState>& scope, c10::Device device)
    : device_(device), scopes_{scope}, baselines_(device), match_(scope->history()) {
  if (!is_capturing(device)) stream_ = current_stream(device);
}

std::shared_ptr<Step> Step::start(const std::shared_ptr<ScopeState>& scope, c10::Device device) {
  const plan::Goal goal = scope->goal_on(device);
  std::shared_ptr<Step> step(new Step(scope, device));
  step->as_listener_ = step;
  step->tape_.emplace(Tape::Options{device, goal, scope->options().verify,
                                    [&baselines = step->baselines_] { return baselines.live_bytes(); }, step});
  step->tape_->offloads().set_store(scope->store());
  step->watch_pressure();
  step->pause();  // for what comes before the first operator that we see
  step->forward_is_open_ = c10::GradMode::is_enabled();
  scope->begin(step);
  step->log_entry_ = StepLog::enrol(step);
  return step;
}

Step::~Step() {
  finish();
}

void Step::join(const std::shared_ptr<ScopeState>& scope) {
  const Lock turn(*this);
  if (finished_ || std::ranges::find(scopes_, scope) != scopes_.end()) return;
  scopes_.push_back(scope);
  scope->begin(shared_from_this());
  if (scope->options().verify) tape_->start_verifying();
  const plan::Goal goal = tighter(tape_->goal(), scope->goal_on(device_));
  if (goal == tape_->goal()) return;
  if (goal.offload != tape_->goal().offload) tape_->offloads().set_store(scope->store());
  tape_->set_goal(goal);
  watch_pressure();
  if (match_.lesson() != nullptr) tape_->scheduler().follow(match_.lesson()->plan_for(goal), match_.is_exact());
}

// Messages.

void Step::leave_message(DeferredEvent message) {
  const std::scoped_lock lock(message_mutex_);
  messages_.push_back(std::move(message));
  has_messages_ = true;
}

void Step::read_messages() {
  while (has_messages_) {
    std::vector<DeferredEvent> messages;
    {
      const std::scoped_lock lock(message_mutex_);
      messages.swap(messages_);
      has_messages_ = false;
    }
    for (DeferredEvent& message : messages) {
      if (message.written) {
        tape_->before_write(message.written, std::move(message.snapshot));
      } else {
        tape_->saves().release(message.released);
      }
    }
  }
}

void Step::release(SaveId id, int64_t bytes) noexcept {
  waiting_bytes_ -= bytes;
  leave_message({.released = id});
  if (auto lock = Lock::try_lock(*this)) {
    const Lock turn(*this, std::move(lock));
    sweep();
  }
}

// Outside forward and backward nobody looks for what the program has dropped, so stragglers would keep it all alive.
void Step::sweep() {
  const int64_t waiting_bytes = waiting_bytes_;
  if (forward_is_open_ || graph_task_ != -1 || waiting_bytes * kSavedPerStraggler > saved_bytes_ ||
      waiting_bytes > waiting_bytes_when_swept_ / 2)
    return;
  waiting_bytes_when_swept_ = waiting_bytes;
  tape_->collect(/*thorough=*/true, /*may_allocate=*/false);
  tape_->forget_unsaved();
}

void Step::before_write(const c10::Storage& storage) {
  if (auto lock = Lock::try_lock(*this, kLongestWaitForTurn)) {
    const Lock turn(*this, std::move(lock));
    tape_->before_write(storage);
  } else {
    leave_message({.written = storage, .snapshot = copy_storage(storage, 0, bytes_of(storage))});
  }
}

void Step::watch_pressure() {
  const plan::Goal& goal = tape_->goal();
  if (goal.kind == plan::Goal::Kind::kFree) return;
  const int64_t threshold_bytes = goal.kind == plan::Goal::Kind::kBudget ? goal.budget_bytes : 0;
  baselines_.meter()->call_above(threshold_bytes, weak_from_this());
}

void Step::on_pressure(int64_t bytes) {
  if (is_own_turn()) {
    tape_->scheduler().make_room(bytes);
  } else if (auto lock = Lock::try_lock(*this)) {
    const Lock turn(*this, std::move(lock));
    tape_->collect(/*thorough=*/false, /*may_allocate=*/false);
    tape_->scheduler().make_room(bytes);
  }
}

// The device had less than the budget, as when its memory is fragmented. Returns whether anything could be freed.
bool Step::back_off() {
  const Lock turn(*this);
  plan::Goal goal = tape_->goal();
  if (finished_ || goal.kind != plan::Goal::Kind::kBudget) return false;
  const int64_t live_bytes = baselines_.live_bytes();
  goal.budget_bytes = std::clamp<int64_t>(live_bytes - live_bytes / kBytesPerByteBackedOff, 1, goal.budget_bytes);
  has_backed_off_ = true;
  tape_->scheduler().set_goal(goal);
  baselines_.meter()->call_above(goal.budget_bytes, weak_from_this());
  tape_->collect(/*thorough=*/true, /*may_allocate=*/false);
  tape_->scheduler().make_room(0);
  return baselines_.live_bytes() < live_bytes;
}

// The end.

bool Step::is_spent(bool at_entry) const {
  if (finished_) return true;
  if (waiting_bytes_ == 0) return at_entry || backward_has_run_ || op_count_ > kMostIdleOperators;
  return waiting_bytes_ * kSavedPerStraggler <= saved_bytes_ &&
         (backward_has_run_ || op_count_ > kMostDroppedOperators);
}

Report Step::report() {
  const Lock turn(*this);
  return make_report(*tape_, places_, forward_is_open_ ? baselines_.peak_bytes() : reported_peak_bytes_);
}

void Step::finish() {
  if (!tape_) return;
  const Lock turn(*this);
  finish_in_turn();
}

void Step::finish_in_turn() {
  if (finished_.exchange(true)) return;
  baselines_.stop();
  places_.resize(tape_->trace().ops.size());

  const auto report = std::make_shared<const Report>(make_report(*tape_, places_, reported_peak_bytes_));
  for (const auto& scope : scopes_) scope->end(*this, report);
  plan::Trace measured = backward_has_run_ ? baselines_.measured(*tape_) : plan::Trace();
  if (log_entry_) log_entry_->set_value({report, measured, tape_->trace()});
  if (backward_has_run_ && !refusal_) scopes_.front()->history().learn(signatures_, std::move(measured));
}

}  // namespace slimgrad::detail
