// Paging the parts of a weight's gradient that wait in autograd's buffers.
//
// A weight that is used twice gets its `.grad` only when the last part has arrived, and `autograd.grad` never sets it.
// So a result of backward that is bound for a managed weight is noted, and is managed too if it outlives its node.
#pragma once

#include "torch/operand_watch.h"

namespace slimgrad::detail {

/// For each large result of an operator in backward.
void note_result_of_backward(const at::Tensor& result);

/// Manages what this thread has noted under other nodes, and `next` doesn't use.
void manage_waiting_gradients(const Kernel& next);

}  // namespace slimgrad::detail
