#include "tiles/run.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <slimgrad/bytes.h>

#include "tiles/products.h"
#include "torch/graph.h"
#include "torch/kernel_state.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail::tiles {
namespace {

using Kind = Expression::Kind;
using torch::autograd::variable_list;

constexpr int64_t kLargestBiasBytes = 1_MiB;

class TileNode final : public GraphNode {
 public:
  using Formula = std::function<variable_list(const at::Tensor& gradient)>;

  /// Returns `value` with a history that leads to `inputs`.
  static at::Tensor attach(const at::Tensor& value, at::TensorList inputs, Formula formula) {
    const auto node = make_node<TileNode>(std::move(formula));
    for (const at::Tensor& input : inputs) node->add_next_edge(gradient_edge_of(input));
    return with_history(value, {node, node->add_input_metadata(value)});
  }

  explicit TileNode(Formula formula) : formula_(std::move(formula)) {}

 private:
  variable_list apply(variable_list&& gradients) override {
    return gradients[0].defined() ? formula_(gradients[0]) : variable_list(num_outputs());
  }

  Formula formula_;
};

class TileRunner {
 public:
  TileRunner(const Chain& chain, at::TensorList inputs, const GradientSums* sums) : chain_(chain), sums_(sums) {
    for (const at::Tensor& input : inputs) inputs_.push_back(input.tensor_data());
    if (sums == nullptr) return;
    for (const Expression* each : chain.expressions()) {
      const auto is_wanted = [&](const ExpressionPtr& input) { return wanted_.count(input.get()) > 0; };
      if (sums->count(each) > 0 || (each->needs_gradient && std::ranges::any_of(each->inputs, is_wanted))) {
        wanted_.insert(each);
      }
    }
  }

  /// `use` gets each tile of the root, and returns its gradient if there are sums. Unless it `reads_values`, a tile may
  /// be uninitialised.
  void run(const Tiling& tiling, bool reads_values, c10::function_ref<at::Tensor(const Box&, const at::Tensor&)> use) {
    skipped_ = reads_values ? nullptr : &chain_.root();
    for (const Tiling::Stage& stage : tiling.stages) {
      for (const Block& block : stage.blocks) blocks_.push_back({&block, compute_block(block)});
      for (const Box& box : stage.tiles) {
        run_tile(box, use);
        for (BlockState& state : blocks_) store_gradients(state);
      }
      for (BlockState& state : blocks_) finish(state);
      blocks_.clear();
    }
  }

 private:
  struct BlockState {
    const Block* block;
    at::Tensor values;
    at::Tensor gradient;
    std::vector<std::pair<Box, at::Tensor>> arrived;  // in the current tile
    int64_t next_row = 0;
  };

  struct Remembered {
    const Expression* expression;
    Box box;
    bool differentiates;
    at::Tensor value;
  };

  // The CPU's 16-bit products take a workspace in float32 of their result's size.
  at::Tensor compute_block(const Block& block) {
    constexpr int64_t kPieces = 8;
    const Expression& product = *block.product;
    if (!c10::isReducedFloatingType(product.dtype)) return compute(product, block.box, /*differentiates=*/false);
    at::Tensor values = at::empty(block.box.size, at::dtype(product.dtype));
    const int64_t columns = block.box.size[1];
    for (int64_t first = 0, step = columns / kPieces + 1; first < columns; first += step) {
      const Box piece = block.box.narrow(1, first, std::min(step, columns - first));
      piece.within(block.box).of(values).copy_(compute(product, piece, /*differentiates=*/false));
    }
    return values;
  }

  void run_tile(const Box& box, c10::function_ref<at::Tensor(const Box&, const at::Tensor&)> use) {
    at::Tensor tile = evaluate(chain_.root(), box, /*differentiates=*/true);
    remembered_.clear();
    const at::Tensor gradient = use(box, tile.tensor_data());
    const GraphEdge edge = gradient_edge_of(tile);
    tile.reset();
    if (edge.is_valid()) detail::run_backward(edge, gradient);
  }

  [[nodiscard]] at::Tensor sum_for(const Expression& expression, const Box& box) const {
    const auto found = sums_->find(&expression);
    return found == sums_->end() ? at::Tensor() : box.of(found->second);
  }

  at::Tensor evaluate(const Expression& expression, const Box& box, bool differentiates) {
    differentiates = differentiates && wanted_.count(&expression) > 0;
    if (!chain_.is_used_twice(expression)) return compute(expression, box, differentiates);
    for (const Remembered& each : remembered_) {
      if (each.expression == &expression && each.box == box && each.differentiates == differentiates) return each.value;
    }
    at::Tensor value = compute(expression, box, differentiates);
    remembered_.push_back({&expression, box, differentiates, value});
    return value;
  }

  at::Tensor compute(const Expression& expression, const Box& box, bool differentiates) {
    if (const at::Tensor sum = differentiates ? sum_for(expression, box) : at::Tensor(); sum.defined()) {
      return TileNode::attach(compute(expression, box, false), {}, [sum](const at::Tensor& gradient) {
        sum.add_(gradient);
        return variable_list();
      });
    }
    if (expression.kind == Kind::kInput) return box.of(inputs_[chain_.position_of(expression)]);
    for (BlockState& state : blocks_) {
      if (state.block->product == &expression) return read(state, box.within(state.block->box), differentiates);
    }

    // PyTorch's formulas would make a gradient of a weight's whole size for each tile.
    const bool adds_in_place =
        differentiates && (expression.kind == Kind::kProduct ||
                           (expression.kind == Kind::kSelect && sums_->count(expression.inputs[0].get()) > 0));
    variable_list parts;
    for (const auto& [position, part] : expression.parts_for(box)) {
      const Expression& input = *expression.inputs[position];
      parts.push_back(evaluate(input, part, differentiates && !(adds_in_place && sums_->count(&input) > 0)));
    }
    const c10::AutoGradMode grad_mode(differentiates && !adds_in_place);
    if (!adds_in_place) return result_of(expression, box, parts);
    const at::Tensor value = &expression == skipped_ ? at::empty({}, parts[0].options()).expand(box.size)
                                                     : result_of(expression, box, parts);
    return TileNode::attach(value, parts, [this, &expression, box, parts](const at::Tensor& gradient) {
      return differentiate(expression, box, parts, gradient);
    });
  }

  static at::Tensor result_of(const Expression& expression, const Box& box, at::TensorList parts) {
    // In 16 bits, PyTorch adds the bias before it rounds.
    if (!is_matrix_product(expression) || expression.dtype != at::kFloat) return expression.compute(box, parts);
    const at::Tensor product = product_of(parts.end()[-2], parts.back()).contiguous();
    return parts.size() > 2 ? product.add_(parts[0]) : product;
  }

  /// Of a product or a selection. Gradients that have a sum are added to it, and the others are returned.
  variable_list differentiate(const Expression& expression, const Box& box, at::TensorList parts,
                              const at::Tensor& gradient) const {
    const c10::NoGradGuard no_grad;
    variable_list results(parts.size());
    for (const auto& [position, part] : expression.parts_for(box)) {
      const at::Tensor sum = sum_for(*expression.inputs[position], part);
      if (!sum.defined() && !parts[position].requires_grad()) continue;
      at::Tensor& result = results[position];
      if (expression.kind == Kind::kSelect) {
        sum.index_add_(selected_dim(expression), parts[1], gradient.to(sum.dtype()));
      } else if (position + 1 == parts.size() && sum.defined()) {
        add_product(sum, parts[position - 1].mT(), gradient);
      } else if (position + 1 == parts.size()) {
        result = parts[position - 1].mT().matmul(gradient);
      } else if (position + 2 == parts.size()) {
        result = product_of(gradient, parts[position + 1].mT());
      } else if (sum.defined()) {
        add_bias_gradient(sum, gradient);
      } else {
        result = at::sum_to(gradient, at::IntArrayRef(part.size));
      }
      if (sum.defined() && result.defined()) sum.add_(std::exchange(result, {}));
    }
    return results;
  }

  static at::Tensor read(BlockState& state, const Box& box, bool differentiates) {
    at::Tensor values = box.of(state.values);
    if (!differentiates) return values;
    return TileNode::attach(values, {}, [&state, box](const at::Tensor& gradient) {
      state.arrived.emplace_back(box, gradient);
      return variable_list();
    });
  }

  // Where no later tile reads this tile's rows or those before them, their gradient takes their place in the block.
  static void store_gradients(BlockState& state) {
    const auto arrived = std::exchange(state.arrived, {});
    if (arrived.empty()) return;
    const bool is_in_place = state.block->is_read_in_order;
    if (!state.gradient.defined()) state.gradient = is_in_place ? state.values : at::zeros_like(state.values);
    if (is_in_place) {
      const int64_t first_stale_row = state.next_row;
      for (const auto& [box, gradient] : arrived) state.next_row = std::max(state.next_row, box.end(0));
      const auto& [box, gradient] = arrived[0];
      const bool fills_its_rows = arrived.size() == 1 && box.size[1] == state.values.size(1);
      state.gradient.slice(0, first_stale_row, fills_its_rows ? box.begin[0] : state.next_row).zero_();
      if (fills_its_rows) {
        box.of(state.gradient).copy_(gradient);
        return;
      }
    }
    for (const auto& [box, gradient] : arrived) box.of(state.gradient).add_(gradient);
  }

  void finish(BlockState& state) {
    if (!state.gradient.defined()) return;
    if (state.block->is_read_in_order) state.gradient.slice(0, state.next_row).zero_();
    const Expression& product = *state.block->product;
    variable_list parts;
    for (const auto& [position, part] : product.parts_for(state.block->box)) {
      parts.push_back(compute(*product.inputs[position], part, /*differentiates=*/false));
    }
    differentiate(product, state.block->box, parts, state.gradient);
  }

  const OwnOperatorsGuard own_;
  const NoHooksGuard no_hooks_;
  const c10::NoGradGuard no_grad_;
  const Chain& chain_;
  variable_list inputs_;
  const GradientSums* sums_;
  ska::flat_hash_set<const Expression*> wanted_;
  const Expression* skipped_ = nullptr;
  std::vector<BlockState> blocks_;
  std::vector<Remembered> remembered_;
};

/// The part of a scatter's result that `tile` adds to.
Box scattered_box(const Reduction& scatter, Box tile) {
  tile.begin[scatter.dim] = 0;
  tile.size[scatter.dim] = scatter.sizes[scatter.dim];
  return tile;
}

at::Tensor index_of_tile(const Chain& chain, const Box& tile, at::TensorList inputs) {
  return tile.of(inputs[chain.position_of(*chain.reduction().index)]);
}

}  // namespace

at::Tensor start_sum(const Expression& expression, const at::Tensor& like, c10::Device device) {
  const OwnOperatorsGuard own;
  // Plain PyTorch sums a bias's gradient pairwise, which tiles that are added one by one match only in a wider type.
  const bool is_vector = std::ranges::count(expression.sizes, 1) + 1 >= std::ssize(expression.sizes);
  const bool is_bias = is_vector && expression.bytes() <= kLargestBiasBytes;
  const auto options =
      at::device(device).dtype(is_bias && expression.dtype == at::kFloat ? at::kDouble : sum_type(expression.dtype));
  return like.defined() ? at::zeros_like(like, like.options().dtype(options.dtype()))
                        : at::zeros(expression.sizes, options);
}

at::Tensor run_forward(const Chain& chain, const Tiling& tiling, at::TensorList inputs, c10::Device device,
                       const GradientSums* sums) {
  TileRunner runner(chain, inputs, sums);
  const Reduction& reduction = chain.reduction();
  const auto options = at::device(device).dtype(chain.root().dtype);
  const at::ScalarType wide_type = sum_type(chain.root().dtype);
  if (reduction.kind == Reduction::Kind::kCollect) {
    at::Tensor result = at::empty(chain.root().sizes, options);
    runner.run(tiling, true, [&](const Box& box, const at::Tensor& tile) { return box.of(result).copy_(tile); });
    return result;
  }
  if (reduction.kind == Reduction::Kind::kScatterAdd) {
    const at::Tensor result = at::zeros(reduction.sizes, options.dtype(wide_type));
    runner.run(tiling, true, [&](const Box& box, const at::Tensor& tile) {
      const at::Tensor index = index_of_tile(chain, box, inputs);
      return scattered_box(reduction, box).of(result).scatter_add_(reduction.dim, index, tile.to(wide_type));
    });
    return result.to(options);
  }
  const at::Tensor total = at::zeros({}, options.dtype(at::kDouble));
  const at::Tensor one = at::ones({}, options);
  runner.run(tiling, true, [&](const Box& box, const at::Tensor& tile) {
    total.add_(tile.sum(wide_type));
    return one.expand(box.size);
  });
  return total.to(wide_type);
}

at::Tensor gradient_of_tile(const Chain& chain, const Box& tile, at::TensorList inputs, const at::Tensor& gradient) {
  const Reduction& reduction = chain.reduction();
  if (reduction.kind == Reduction::Kind::kCollect) return tile.of(gradient);
  if (reduction.kind == Reduction::Kind::kSum) return gradient.to(chain.root().dtype).expand(tile.size);
  return scattered_box(reduction, tile).of(gradient).gather(reduction.dim, index_of_tile(chain, tile, inputs));
}

void run_backward(const Chain& chain, const Tiling& tiling, at::TensorList inputs, const at::Tensor& gradient,
                  const GradientSums& sums) {
  TileRunner(chain, inputs, &sums).run(tiling, false, [&](const Box& box, const at::Tensor& /*tile*/) {
    return gradient_of_tile(chain, box, inputs, gradient);
  });
}

at::Tensor run_whole(const Chain& chain, at::TensorList inputs,
                     c10::function_ref<at::Tensor(const Expression&, at::Tensor)> take) {
  ska::flat_hash_map<const Expression*, const Expression*> last_users;
  for (const Expression* user : chain.expressions()) {
    for (const ExpressionPtr& input : user->inputs) last_users[input.get()] = user;
  }
  ska::flat_hash_map<const Expression*, at::Tensor> values;
  for (const Expression* each : chain.expressions()) {
    const c10::AutoGradMode grad_mode(each->needs_gradient);
    variable_list parts;
    if (each->kind == Kind::kInput) parts.push_back(inputs[chain.position_of(*each)]);
    for (const auto& [position, box] : each->parts_for(each->whole())) {
      const at::Tensor& value = values.at(each->inputs[position].get());
      parts.push_back(box.of(each->needs_gradient || !value.requires_grad() ? value : value.tensor_data()));
    }
    at::Tensor value = each->compute(each->whole(), parts);
    parts.clear();
    for (const ExpressionPtr& input : each->inputs) {
      if (last_users[input.get()] == each) values.erase(input.get());
    }
    values[each] = take(*each, std::move(value));
  }
  return values[&chain.root()];
}

}  // namespace slimgrad::detail::tiles
