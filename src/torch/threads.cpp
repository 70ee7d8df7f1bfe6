#include "torch/threads.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/util/thread_name.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch/graph.h"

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

}  // namespace

ThreadId current_thread() {
  return ThreadId{at::RecordFunction::currentThreadId()};
}

Caller current_caller() {
  const auto node = torch::autograd::get_current_node();
  return {
      .thread = current_thread(),
      .forward_thread = node && !accumulates_into_leaf(*node) ? ThreadId{node->thread_id()} : ThreadId::kNone,
      .is_in_backward = torch::autograd::get_current_graph_task_id() != -1,
      .is_helper = at::in_parallel_region() || is_pool_thread(),
  };
}

}  // namespace slimgrad::detail
