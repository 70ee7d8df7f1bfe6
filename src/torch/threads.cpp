#include "torch/threads.h"

#include <ATen/record_function.h>

#include "torch/graph.h"

namespace slimgrad::detail {

ThreadId current_thread() {
  return ThreadId{at::RecordFunction::currentThreadId()};
}

ThreadId forward_thread() {
  const auto node = torch::autograd::get_current_node();
  return node && !accumulates_into_leaf(*node) ? ThreadId{node->thread_id()} : ThreadId::kNone;
}

}  // namespace slimgrad::detail
