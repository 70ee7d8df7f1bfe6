#include "tiles/deferred.h"

#include <c10/util/ScopeExit.h>

#include "tiles/run.h"
#include "torch/autograd_state.h"
#include "torch/graph.h"
#include "torch/kernel_state.h"
#include "torch/saved_tensor_hook.h"
#include "torch/stack.h"

namespace slimgrad::detail::tiles {
namespace {

thread_local bool makes_whole = false;

/// The deferred tensor, if it is alive, that is no view and has this expression.
at::Tensor tensor_of(const Expression& expression) {
  auto impl = expression.links.tensor ? expression.links.tensor->lock() : nullptr;
  const at::Tensor tensor = impl ? at::Tensor(std::move(impl)) : at::Tensor();
  return Deferred::of(tensor) ? tensor : at::Tensor();
}

void note_whole(const Expression& expression, const Room& room) {
  expression.links.was_whole = true;
  if (std::exchange(expression.links.is_counted, false)) room.step->tiled_bytes -= expression.bytes();
}

ExpressionPtr view_expression(const ExpressionPtr& base, const at::Tensor& view, const GraphEdge& edge) {
  const c10::AutoGradMode grad_mode(edge.is_valid());
  ExpressionPtr expression = strided(base, view);
  if (expression && edge.is_valid()) expression->set_edge(edge);
  return expression;
}

}  // namespace

at::Tensor Deferred::make(const BoundChain& bound, bool is_narrow) {
  const auto contents = std::make_shared<Deferred>();
  contents->expression_ = bound.chain.shared_root();
  contents->inputs_ = bound.inputs;
  contents->room_ = bound.room;
  contents->is_narrow_ = is_narrow;
  const Expression& root = bound.chain.root();
  at::Tensor tensor = make_deferred(stand_in_without_memory(root.sizes, root.dtype, bound.device), contents);
  root.links.tensor.emplace(tensor.getIntrusivePtr());
  if (const GraphEdge edge = make_deferred_node(bound); edge.is_valid()) set_gradient_edge(tensor, edge);
  return tensor;
}

// PyTorch's own operator, on a tensor without memory, gives the strides, the errors and the node.
bool Deferred::try_view(const OperatorCall& call) {
  const at::Tensor parent = call.arguments()[0].toTensor();
  const std::shared_ptr<Deferred> contents = of(parent);
  if (!contents) return false;
  const at::Tensor base = contents->base_.defined() ? contents->base_ : parent;
  const ExpressionPtr& base_expression = of(base)->expression_;
  torch::jit::Stack stack = call.arguments().vec();
  {
    const OwnOperatorsGuard own;
    const at::Tensor memory = stand_in_without_memory(base.sizes(), base.scalar_type(), base.device());
    stack[0] = with_history(View(parent).of(memory.storage()), contents->expression_->edge());
    call.op.callBoxed(stack);
  }

  bool is_possible = true;
  stack = replace_tensors(stack, [&](const at::Tensor& like) {
    const auto view = std::make_shared<Deferred>();
    view->base_ = base;
    view->base_expression_ = base_expression;
    view->is_detached_ = contents->is_detached_ || like.grad_fn() == nullptr;
    view->expression_ =
        view_expression(base_expression, like, view->is_detached_ ? GraphEdge() : gradient_edge_of(like));
    is_possible = is_possible && view->expression_ && like.dtype() == base.dtype() && !like.is_neg();
    const c10::InferenceMode as_parent(parent.is_inference());
    at::Tensor result = make_deferred(like, view);
    copy_view_relation(result, parent, like);
    of(base)->views_.emplace_back(result.getIntrusivePtr());
    return result;
  });
  std::erase_if(of(base)->views_, [](const WeakTensor& view) { return view.expired(); });
  if (!is_possible) return false;
  torch::jit::drop(call.stack, call.arguments().size());
  std::ranges::move(stack, std::back_inserter(call.stack));
  return true;
}

// Autograd must be recording just as it was for the tensor, and a view must be the whole base in the same order.
bool Deferred::may_write(const at::Tensor& tensor, const Expression& result) const {
  const Expression& whole = *base().expression_;
  const bool gains_history = !base_.defined() && !whole.needs_gradient;
  const bool keeps_history = whole.needs_gradient == result.needs_gradient && (!is_detached_ || !whole.needs_gradient);
  if (!(gains_history || keeps_history) || (tensor.is_inference() && !c10::InferenceMode::is_enabled())) return false;
  return tensor.is_contiguous() && tensor.numel() == whole.whole().numel() && may_be_written_in_place(tensor);
}

void Deferred::write(const at::Tensor& tensor, ExpressionPtr expression, const HeldInputs& inputs) {
  if (base_.defined()) {
    of(base_)->write(base_, reshaped(expression, base_.sizes()), inputs);
    tensor.grad_fn();  // autograd renews a view's history only when it is asked for
    return;
  }
  const BoundChain bound(expression, {}, inputs, room_, tensor.device());
  expression_->links.tensor.reset();
  expression->links.tensor.emplace(tensor.getIntrusivePtr());
  expression_ = std::move(expression);
  inputs_ = bound.inputs;
  note_written(tensor, make_deferred_node(bound));
}

bool Deferred::has_wide_ancestor() const {
  const Chain chain(expression_);
  return std::ranges::any_of(chain.expressions(), [&](const Expression* each) {
    const at::Tensor tensor = tensor_of(*each);
    return tensor.defined() && !of(tensor)->is_narrow_;
  });
}

ExpressionPtr Deferred::expression(const at::Tensor& tensor) {
  if (base_.defined()) {
    const ExpressionPtr current = of(base_)->expression(base_);
    if (!current) return nullptr;
    if (current != base_expression_) {  // the base has been written, and autograd gives the view a new history
      if (is_detached_ && current->needs_gradient) return nullptr;
      expression_ = view_expression(base_expression_ = current, tensor, gradient_edge_of(tensor));
    }
  } else if (is_narrow_ && !has_wide_ancestor()) {
    return nullptr;
  }
  return has_history(tensor, expression_->edge().function.get()) ? expression_ : nullptr;
}

void Deferred::take_memory(const at::Tensor& tensor, const at::Tensor& whole) {
  std::vector<at::Tensor> views;
  for (const WeakTensor& view : views_) {
    if (auto impl = view.lock()) views.emplace_back(std::move(impl));
  }
  give_memory(tensor, views, whole);
}

bool Deferred::is_making_whole() {
  return makes_whole;
}

at::Tensor Deferred::compute_whole(const BoundChain& bound) {
  const OrdinaryForwardGuard ordinary(/*grad_mode=*/true);
  const NoHooksGuard no_hooks;
  const auto restore = c10::make_scope_exit([before = std::exchange(makes_whole, true)] { makes_whole = before; });
  return run_whole(bound.chain, bound.tensors(), [&](const Expression& expression, at::Tensor value) {
    note_whole(expression, bound.room);
    const at::Tensor tensor = tensor_of(expression);
    if (tensor.defined()) {
      // Autograd may have saved `value`, and would miss a write through a tensor with another version counter.
      const bool needs_copy = !value.is_contiguous() || value.storage_offset() != 0 ||
                              (value.requires_grad() && !can_share_versions(tensor, value));
      of(tensor)->take_memory(tensor, needs_copy ? value.tensor_data().clone(at::MemoryFormat::Contiguous) : value);
    }
    const GraphEdge edge = expression.edge();
    if (!edge.is_valid()) return value;
    bypass_deferred_node(expression, gradient_edge_of(value));
    return with_history(value, edge);
  });
}

void Deferred::make_whole(const at::Tensor& tensor) {
  if (base_.defined()) return tiles::make_whole(at::Tensor(base_));
  const BoundChain bound(expression_, {}, inputs_, room_, tensor.device());
  note_whole(*expression_, room_);
  if (is_in_backward()) {  // the engine has counted the graph's edges, so the node stays, and computes its tiles again
    const OrdinaryForwardGuard ordinary(/*grad_mode=*/false);
    const Tiling tiling = choose_tiling(bound.chain, room_, bound.device);
    return take_memory(tensor, run_forward(bound.chain, tiling, bound.tensors(), bound.device));
  }
  if (2 * expression_->bytes() <= bound.chain.widest_bytes()) {
    const OrdinaryForwardGuard ordinary(expression_->needs_gradient);
    const NoHooksGuard no_hooks;
    if (const at::Tensor whole = try_in_tiles(bound); whole.defined()) {
      bypass_deferred_node(*expression_, gradient_edge_of(whole));
      return take_memory(tensor, whole);
    }
  }
  compute_whole(bound);
}

at::Tensor try_in_tiles(const BoundChain& bound) {
  const Chain& chain = bound.chain;
  if (bound.room.suffices_for(chain.whole_bytes(), chain.reduction().kind == Reduction::Kind::kSum)) return {};
  Tiling tiling = choose_tiling(chain, bound.room, bound.device);
  if (tiling.working_bytes >= chain.whole_bytes()) return {};
  at::Tensor result = run_in_tiles(bound, std::move(tiling));
  for (const Expression* each : chain.expressions()) {
    const bool is_result = each == &chain.root() && chain.reduction().kind == Reduction::Kind::kCollect;
    if (!chain.is_wide(*each) || is_result || each->links.was_whole) continue;
    if (!std::exchange(each->links.is_counted, true)) bound.room.step->tiled_bytes += each->bytes();
  }
  return result;
}

void make_whole(const at::Tensor& tensor) {
  if (const auto contents = Deferred::of(tensor)) contents->make_whole(tensor);
}

}  // namespace slimgrad::detail::tiles
