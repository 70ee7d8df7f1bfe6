#include "torch/threads.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/util/thread_name.h>

#include <atomic>

#include "torch/autograd_state.h"
#include "torch/graph.h"
#include "torch/interpreter.h"

namespace slimgrad::detail {
namespace {

// Only their names tell gloo's threads and the inter-op pool's from the program's own.
bool is_pool_thread() {
  thread_local const bool is_named_so = [] {
    const std::string name = c10::getThreadName();
    return name == "pt_gloo_runloop" || name == "PTThreadPool";
  }();
  return is_named_so;
}

std::atomic<ThreadId> last_program_thread = ThreadId::kNone;
std::atomic<uint64_t> program_thread_switches = 0;

void note_program_thread(ThreadId thread) {
  if (last_program_thread.load(std::memory_order_relaxed) == thread) return;
  last_program_thread = thread;
  ++program_thread_switches;
}

}  // namespace

ThreadId current_thread() {
  return ThreadId{at::RecordFunction::currentThreadId()};
}

Caller current_caller() {
  const auto node = torch::autograd::get_current_node();
  const Caller caller{
      .thread = current_thread(),
      .forward_thread = node && !accumulates_into_leaf(*node) ? ThreadId{node->thread_id()} : ThreadId::kNone,
      .is_in_backward = is_in_backward(),
      .is_helper = at::in_parallel_region() || is_pool_thread(),
  };
  if (!caller.is_in_backward && !caller.is_helper) note_program_thread(caller.thread);
  return caller;
}

ConcurrencyProbe::ConcurrencyProbe() {
  note_program_thread(current_thread());
  thread_switches_ = program_thread_switches;
}

bool ConcurrencyProbe::has_seen_other_threads() const {
  const Interpreter* const python = Interpreter::installed();
  return program_thread_switches != thread_switches_ || (python != nullptr && python->has_other_threads());
}

}  // namespace slimgrad::detail
