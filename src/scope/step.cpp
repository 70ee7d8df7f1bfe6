#include "scope/step.h"

#include <c10/util/hash.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "scope/saved.h"
#include "scope/state.h"
#include "scope/verdict.h"
#include "torch/stack.h"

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

int64_t largest_bytes(c10::ArrayRef<c10::IValue> values) {
  int64_t bytes = 0;
  for_each_tensor(values,
                  [&](const at::Tensor& tensor) { bytes = std::max(bytes, is_plain(tensor) ? bytes_of(tensor) : 0); });
  return bytes;
}

}  // namespace

/// See Note [Taking turns].
class Step::Turn {
 public:
  explicit Turn(Step& step) : Turn(step, std::unique_lock(step.turn_mutex_)) {}

  Turn(Step& step, std::unique_lock<std::mutex> lock)
      : step_(step), lock_(std::move(lock)), trusted_(step.as_listener_) {
    step_.turn_owner_ = std::this_thread::get_id();
    step_.baselines_.suspend(step_.tape_->values().own_bytes());
    step_.read_messages();
  }

  ~Turn() {
    step_.read_messages();
    step_.baselines_.resume();
    step_.turn_owner_ = std::thread::id();
  }

  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  /// An empty lock if this thread has the turn already, or another doesn't end its own in time.
  static std::unique_lock<std::mutex> try_lock(Step& step, std::chrono::milliseconds patience = {}) {
    if (step.is_own_turn()) return {};
    std::unique_lock lock(step.turn_mutex_, std::try_to_lock);
    for (; !lock && patience.count() > 0; --patience) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      (void)lock.try_lock();
    }
    return lock;
  }

 private:
  Step& step_;
  std::unique_lock<std::mutex> lock_;
  TrustedAccessGuard trusted_;
};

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
  const Turn turn(*this);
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

void Step::leave_message(Message message) {
  const std::scoped_lock lock(message_mutex_);
  messages_.push_back(std::move(message));
  has_messages_ = true;
}

void Step::read_messages() {
  while (has_messages_) {
    std::vector<Message> messages;
    {
      const std::scoped_lock lock(message_mutex_);
      messages.swap(messages_);
      has_messages_ = false;
    }
    for (Message& message : messages) {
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
  if (auto lock = Turn::try_lock(*this)) {
    const Turn turn(*this, std::move(lock));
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
  if (auto lock = Turn::try_lock(*this, kLongestWaitForTurn)) {
    const Turn turn(*this, std::move(lock));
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
  } else if (auto lock = Turn::try_lock(*this)) {
    const Turn turn(*this, std::move(lock));
    tape_->collect(/*thorough=*/false, /*may_allocate=*/false);
    tape_->scheduler().make_room(bytes);
  }
}

// The device had less than the budget, as when its memory is fragmented. Returns whether anything could be freed.
bool Step::back_off() {
  const Turn turn(*this);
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

// Forward.

void Step::record(const OperatorCall& call, const OperatorInfo& info) {
  const bool has_no_effects =
      info.work && info.work != Work::kRandom && !info.in_place && info.written_by(call.arguments()).empty();
  if (device_.is_cpu() || !has_no_effects) return record_once(call, info);
  for (const torch::jit::Stack before = call.stack;;) {
    try {
      return record_once(call, info);
    } catch (const c10::OutOfMemoryError&) {
      call.stack = before;
      if (!back_off()) throw;
    }
  }
}

void Step::record_once(const OperatorCall& call, const OperatorInfo& info) {
  bool needs_gradient = false;
  size_t gradient_flags = 0;
  for_each_tensor(call.arguments(), [&](const at::Tensor& input) {
    if (!input.requires_grad()) return;
    needs_gradient = true;
    const at::TensorBase& base = input.is_view() ? input._base() : input;
    gradient_flags = 2 * gradient_flags + (base.is_leaf() && at::Tensor(base).grad().defined() ? 1 : 0);
  });
  const Place place = current_place();

  Tape::Call pending = [&] {
    const Turn turn(*this);
    baselines_.file(*tape_);
    tape_->collect(/*thorough=*/false, /*may_allocate=*/true);
    note_new_operators(place, 0);
    return tape_->prepare(call.op, info, call.arguments());
  }();

  SaveCollector collector;
  try {
    std::optional<SavedTensorHookGuard> hooked;
    if (needs_gradient) hooked.emplace(SaveCollector::hook());
    std::optional<TrustedAccessGuard> trusted;
    if (info.work) trusted.emplace(as_listener_);
    std::optional<PrivateDraw> draw;
    if (info.work == Work::kRandom && !needs_gradient) {
      draw.emplace(torch::jit::peek(call.stack, *info.generator, pending.arguments.size()), device_);
      pending.arguments[*info.generator] = draw->start();
      pending.has_private_generator = true;
    }
    call.proceed_unseen();
  } catch (...) {
    std::ranges::for_each(collector.saved, &ScopedTensor::abandon);
    const Turn turn(*this);
    tape_->abandon(pending);
    throw;
  }
  commit(pending, call.results(), collector.saved, place, gradient_flags);
}

void Step::commit(Tape::Call& pending, c10::ArrayRef<c10::IValue> results,
                  c10::ArrayRef<std::shared_ptr<ScopedTensor>> saved, const Place& place, size_t gradient_flags) {
  const Turn turn(*this);
  const int64_t peak_bytes = baselines_.take();
  const int64_t after_bytes = tape_->values().baseline_bytes();
  const int64_t unit_bytes = largest_bytes(results);
  // Backward's baselines are only a guess until forward ends.
  const plan::Op measured{.workspace_bytes = std::max<int64_t>(peak_bytes - after_bytes, 0),
                          .baseline = {peak_bytes, unit_bytes, peak_bytes + unit_bytes}};
  c10::SmallVector<Tape::Saved*, 4> entries;
  for (const auto& tensor : saved) entries.push_back(&tensor->entry);
  plan::OpId op = plan::kNone;
  try {
    op = tape_->commit(pending, results, entries, measured);
  } catch (...) {  // out of memory for a copy, before anything was saved
    std::ranges::for_each(saved, &ScopedTensor::abandon);
    tape_->abandon(pending);
    throw;
  }
  for (const auto& tensor : saved) {
    const at::Tensor& original = tensor->entry.tensor;
    bool is_result = false;
    for_each_tensor(results, [&](const at::Tensor& result) { is_result = is_result || result.is_same(original); });
    for (const size_t written : pending.info.written) {
      is_result = is_result || is_argument(original, pending.arguments[written]);
    }
    const int64_t bytes = tensor->bind(shared_from_this(), tape_->saves().all()[tensor->entry.id],
                                       !is_result && is_argument(original, pending.arguments));
    saved_bytes_ += bytes;
    waiting_bytes_ += bytes;
  }
  baselines_.after_forward(*tape_, op, results);
  note_new_operators(place, gradient_flags);
  forward_is_open_ = true;
  backward_is_prepared_ = false;
  waiting_bytes_when_swept_ = std::numeric_limits<int64_t>::max();
}

void Step::note_new_operators(const Place& place, size_t gradient_flags) {
  const plan::Trace& trace = tape_->trace();
  if (signatures_.size() == trace.ops.size()) return;
  while (signatures_.size() < trace.ops.size()) {
    const auto id = static_cast<plan::OpId>(signatures_.size());
    Signature signature = signatures_.empty() ? Signature() : signatures_.back();
    const auto mix = [](size_t& hash, auto value) {
      hash = c10::hash_combine(hash * 0x9e3779b97f4a7c15U, static_cast<size_t>(value));
    };
    mix(signature.structure, reinterpret_cast<uintptr_t>(tape_->values().name_of(id).data()));
    for (const plan::ValueId input : trace.ops[id].inputs) mix(signature.structure, input);
    for (const plan::ValueId output : trace.ops[id].outputs) {
      mix(signature.structure, output);
      mix(signature.sizes, trace.values[output].bytes);
    }
    mix(signature.sizes, signature.structure + gradient_flags);
    signatures_.push_back(signature);
    places_.push_back(place);
  }
  op_count_ = std::ssize(trace.ops);
  // Until something is saved there is nothing to decide, and the sizes so far may not tell steps apart.
  if (!has_saved() || finished_ || !match_.advance(signatures_, tape_->goal())) return;
  Lesson* const lesson = match_.lesson();
  tape_->scheduler().follow(lesson != nullptr ? lesson->plan_for(tape_->goal()) : nullptr, match_.is_exact());
}

bool Step::has_measured_twin() const {
  return match_.is_exact() && match_.lesson()->signatures.size() == signatures_.size();
}

void Step::judge() {
  forward_is_open_ = false;
  reported_peak_bytes_ = baselines_.peak_bytes();
  if (tape_->goal().budget_bytes == 0 || has_backed_off_) return;
  // A step that has been through backward isn't refused later, whatever its backward took: training would stop.
  if (match_.is_exact()) return;
  // Forward may go on after a backward, as for a gradient penalty, and then needs more than it seemed to at first.
  auto refusal =
      judge_budget(*tape_, baselines_, places_, /*forward_counts=*/!backward_has_run_ || refusal_, *scopes_.front());
  if (refusal && (!refusal_ || refusal->needed_bytes > refusal_->needed_bytes)) refusal_ = std::move(refusal);
}

void Step::pause() {
  baselines_.after_forward(*tape_, tape_->add_pause(), {});
  note_new_operators(nullptr, 0);
}

std::optional<BudgetError> Step::end_forward() {
  const Turn turn(*this);
  if (forward_is_open_ && !finished_) {
    baselines_.file(*tape_);
    tape_->collect(/*thorough=*/true, /*may_allocate=*/is_on_its_stream());
    tape_->offloads().shed(tape_->offloads().transit_bytes());  // nobody will look for finished copies for a while
    pause();
    judge();
  }
  if (refusal_) finish_in_turn();
  return std::exchange(refusal_, std::nullopt);
}

void Step::keep(const at::Tensor& tensor) {
  const Turn turn(*this);
  tape_->keep(tensor.storage());
}

void Step::end_block() {
  const Turn turn(*this);
  tape_->end_block();
}

bool Step::knows_history_of(const at::Tensor& tensor) {
  const Turn turn(*this);
  return tape_->buffers().find(storage_of(tensor)) != plan::kNone;
}

// Backward.

void Step::begin_backward() {
  tape_->collect(/*thorough=*/true, /*may_allocate=*/false);
  if (forward_is_open_ && !finished_) judge();  // thrown when the scope is left
  if (has_measured_twin()) {
    Baselines::copy(*tape_, match_.lesson()->trace);
  } else if (tape_->goal().kind != plan::Goal::Kind::kFree) {
    baselines_.estimate(*tape_, Baselines::Outlook::kStarted);
  }
  tape_->scheduler().begin_backward();
  backward_is_prepared_ = true;
}

at::Tensor Step::unpack(SaveId id) {
  const Turn turn(*this);
  const Save& save = tape_->saves().all()[id];
  const int graph_task = torch::autograd::get_current_graph_task_id();
  if (graph_task == -1) return tape_->saves().unpack(id, /*last=*/false);  // someone looks at `grad_fn._saved_self`

  if (std::exchange(graph_task_, graph_task) != graph_task) {
    // The last tensor is released before the last gradient is made, so this also keeps the step alive until then.
    torch::autograd::Engine::get_default_engine().queue_callback([self = shared_from_this()] { self->end_backward(); });
  }
  if (!backward_is_prepared_) begin_backward();
  if (baselines_.before_backward(*tape_, save.by)) {
    tape_->collect(/*thorough=*/false, /*may_allocate=*/false);
    tape_->sources().retire_unsaved();
  }
  const bool last = !torch::autograd::get_current_graph_task_keep_graph();
  at::Tensor tensor = tape_->saves().unpack(id, last);
  if (save.borrowed && last && tensor.storage().use_count() == 1) baselines_.hand_over(bytes_of(tensor.storage()));
  return tensor;
}

void Step::end_backward() {
  int64_t over_bytes = 0;
  std::shared_ptr<Store> store;
  {
    const Turn turn(*this);
    graph_task_ = -1;
    if (finished_) return;
    backward_has_run_ = true;
    store = tape_->offloads().store();
    baselines_.file(*tape_);
    baselines_.after_backward();
    reported_peak_bytes_ = baselines_.peak_bytes();
    const plan::Goal& goal = tape_->goal();
    if (goal.budget_bytes > 0) over_bytes = reported_peak_bytes_ - goal.budget_bytes;
    if (waiting_bytes_ == 0) finish_in_turn();
    sweep();
  }
  std::optional<c10::WarningUtils::WarningHandlerGuard> handled;
  if (!device_.is_cpu() && device_warning_handler != nullptr) handled.emplace(device_warning_handler);
  if (store) store->warn_if_full();
  if (over_bytes > 0) scopes_.front()->warn_over_budget(over_bytes);
}

// The end.

bool Step::is_spent(bool at_entry) const {
  if (finished_) return true;
  if (waiting_bytes_ == 0) return at_entry || backward_has_run_ || op_count_ > kMostIdleOperators;
  return waiting_bytes_ * kSavedPerStraggler <= saved_bytes_ &&
         (backward_has_run_ || op_count_ > kMostDroppedOperators);
}

Report Step::report() {
  const Turn turn(*this);
  return make_report(*tape_, places_, forward_is_open_ ? baselines_.peak_bytes() : reported_peak_bytes_);
}

void Step::finish() {
  if (!tape_) return;
  const Turn turn(*this);
  finish_in_turn();
}

void Step::finish_in_turn() {
  if (finished_.exchange(true)) return;
  baselines_.stop();
  places_.resize(tape_->trace().ops.size());

  const auto report = std::make_shared<const Report>(make_report(*tape_, places_, reported_peak_bytes_));
  for (const auto& scope : scopes_) scope->end(*this, report);
  if (log_entry_) {
    log_entry_->set_value({report, backward_has_run_ ? baselines_.measured(*tape_) : plan::Trace(), tape_->trace()});
  }
  if (backward_has_run_ && !refusal_) scopes_.front()->history().learn(signatures_, baselines_.measured(*tape_));
}

}  // namespace slimgrad::detail
