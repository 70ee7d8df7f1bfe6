// A step's backward: handing saved tensors back, and warning of a peak that was over the budget.
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "scope/state.h"
#include "scope/step_lock.h"

namespace slimgrad::detail {

void Step::begin_backward() {
  tape_->collect(/*thorough=*/true, /*may_allocate=*/false);
  if (forward_is_open_ && !finished_) judge();  // thrown when the scope is left
  if (has_measured_twin()) {
    MemoryProfile::copy(*tape_, match_.lesson()->trace);
  } else if (tape_->goal().kind != plan::Goal::Kind::kFree) {
    baselines_.estimate(*tape_, MemoryProfile::Outlook::kStarted);
  }
  tape_->scheduler().begin_backward();
  backward_is_prepared_ = true;
}

at::Tensor Step::unpack(SaveId id) {
  const Lock turn(*this);
  const SavedRecord& save = tape_->saves().all()[id];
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
  if (save.storage != nullptr) tape_->sources().note_unpacked(save.storage);
  const bool last = !torch::autograd::get_current_graph_task_keep_graph();
  at::Tensor tensor = tape_->saves().unpack(id, last);
  if (save.borrowed && last && tensor.storage().use_count() == 1) baselines_.hand_over(bytes_of(tensor.storage()));
  return tensor;
}

void Step::end_backward() {
  int64_t over_bytes = 0;
  std::shared_ptr<OffloadBackend> store;
  {
    const Lock turn(*this);
    graph_task_ = -1;
    tape_->sources().retire_unsaved();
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

}  // namespace slimgrad::detail
