#include "torch/progress.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <pthread.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <mutex>

namespace slimgrad::detail {
namespace {

// Callbacks are plain functions, and other threads may have copies of them after the guard has gone.
std::atomic<ProgressListener*> progress_listener = nullptr;
std::mutex progress_mutex;
thread_local int progress_depth = 0;

struct WorkInProgress final : at::ObserverContext {
  uint64_t sequence_number = at::sequence_number::peek();
  at::Tensor leaf;
  bool had_gradient = false;
};

template <typename Tell>
void tell_progress(const Tell& tell) {
  if (progress_listener == nullptr) return;  // a forked child mustn't touch the lock
  const std::scoped_lock lock(progress_mutex);
  if (ProgressListener* const listener = progress_listener) tell(*listener);
}

std::unique_ptr<at::ObserverContext> on_work_start(const at::RecordFunction& function) {
  if (function.isAsync()) return nullptr;
  auto work = std::make_unique<WorkInProgress>();
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    if (auto* const node = dynamic_cast<torch::autograd::AccumulateGrad*>(torch::autograd::get_current_node().get())) {
      work->leaf = node->variable;
      work->had_gradient = work->leaf.grad().defined();
    }
  }
  if (progress_depth++ == 0) {
    tell_progress([](auto& listener) { listener.before_work(torch::autograd::get_current_graph_task_id() != -1); });
  }
  return work;
}

void on_work_end(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
  if (context == nullptr) return;
  const auto& work = static_cast<const WorkInProgress&>(*context);
  if (work.leaf.defined() && work.leaf.grad().defined()) {
    tell_progress([&](auto& listener) { listener.after_gradient(work.leaf, !work.had_gradient); });
  }
  if (--progress_depth == 0) {
    tell_progress([&](auto& listener) { listener.after_work(at::sequence_number::peek() != work.sequence_number); });
  }
}

}  // namespace

ProgressGuard::ProgressGuard(ProgressListener& listener) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { progress_listener = nullptr; });
  ProgressListener* none = nullptr;
  TORCH_CHECK(progress_listener.compare_exchange_strong(none, &listener),
              "slimgrad: a step is being profiled already, and a process can profile only one at a time.");
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_work_start, on_work_end)
                                             .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

ProgressGuard::~ProgressGuard() {
  at::removeCallback(callback_);
  const std::scoped_lock lock(progress_mutex);
  progress_listener = nullptr;
}

}  // namespace slimgrad::detail
