#include "torch/threads.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch/graph.h"

namespace slimgrad::detail {

ThreadId current_thread() {
  return ThreadId{at::RecordFunction::currentThreadId()};
}

Caller current_caller() {
  const auto node = torch::autograd::get_current_node();
  return {
      .thread = current_thread(),
      .forward_thread = node && !accumulates_into_leaf(*node) ? ThreadId{node->thread_id()} : ThreadId::kNone,
      .is_in_backward = torch::autograd::get_current_graph_task_id() != -1,
      .is_in_kernel = at::in_parallel_region(),
  };
}

}  // namespace slimgrad::detail
