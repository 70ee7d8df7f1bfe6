#include "scope/paged_gradients.h"

#include "scope/state.h"
#include "torch/stack.h"

namespace slimgrad::detail {

void PagedGradients::add_scope(ScopeState& scope) {
  if (scope.paging() != nullptr) unused_weights_.merge(scope.paging()->weights_with_paged_gradients());
}

void PagedGradients::add_operator(plan::OpId op, Arguments arguments) {
  if (unused_weights_.empty()) return;
  for_each_tensor(arguments, [&](const at::Tensor& input) {
    const at::TensorBase& base = input.is_view() ? input._base() : input;
    const c10::TensorImpl* const weight = base.unsafeGetTensorImpl();
    if (!input.requires_grad() || unused_weights_.erase(weight) == 0 || weight->grad().defined()) return;
    bytes_by_op_.emplace_back(op, base.numel() * base.element_size());
  });
}

void PagedGradients::leave_out_of(Tape& tape) const {
  if (bytes_by_op_.empty()) return;
  int64_t paged_bytes = 0;
  auto next = bytes_by_op_.rbegin();
  for (auto op = static_cast<plan::OpId>(tape.trace().ops.size()) - 1; op >= 0; --op) {
    for (; next != bytes_by_op_.rend() && next->first > op; ++next) paged_bytes += next->second;
    plan::Baseline baseline = tape.trace().ops[op].baseline;
    // The estimate lacks a gradient that the loss doesn't lead to.
    baseline.waiting_bytes = std::max<int64_t>(baseline.waiting_bytes - paged_bytes, 0);
    baseline.backward_bytes = std::max<int64_t>(baseline.backward_bytes - paged_bytes, 0);
    tape.set_baseline(op, baseline);
  }
}

}  // namespace slimgrad::detail
