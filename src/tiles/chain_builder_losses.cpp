// The rules of losses. Each tile runs PyTorch's own loss without a reduction, and the mean is taken at the end.
#include <ATen/core/Reduction.h>

#include <numeric>

#include "tiles/chain_builder.h"

namespace slimgrad::detail::tiles {
namespace {

/// Takes the reduction out of `call`.
int64_t take_reduction(TileCall& call) {
  c10::IValue& reduction = call.arguments[*call.op.schema().argumentIndexWithName("reduction")];
  return std::exchange(reduction, int64_t{at::Reduction::None}).toInt();
}

}  // namespace

ChainBuilder::Results ChainBuilder::element_loss() {
  if (tensor_at(0).sizes() != tensor_at(1).sizes()) return {};
  TileCall call{op_, arguments_};
  const int64_t reduction = take_reduction(call);
  ExpressionPtr losses = broadcast(std::move(call));
  if (reduction == at::Reduction::None) return finish(std::move(losses));
  const at::Tensor total = total_of(losses);
  if (!total.defined()) return {};
  return {(reduction == at::Reduction::Mean ? total.div(losses->whole().numel()) : total).to(losses->dtype)};
}

ChainBuilder::Results ChainBuilder::class_loss() {
  constexpr int64_t kClassDim = 1;
  const std::vector<at::Tensor> tensors = tensor_arguments();
  const at::Tensor& scores = tensors[0];
  const at::Tensor& target = tensors[1];
  if (scores.dim() < 2 || !scores.is_floating_point()) return {};
  at::DimVector sizes(scores.sizes());
  sizes.erase(sizes.begin() + kClassDim);
  DimMap rows(sizes.size());
  std::iota(rows.begin(), rows.end(), 0);
  DimMap with_classes = rows;
  with_classes.insert(with_classes.begin() + kClassDim, kWhole);

  const bool has_probabilities = target.sizes() == scores.sizes() && target.dtype() == scores.dtype();
  const bool has_classes = target.sizes() == at::IntArrayRef(sizes) && target.scalar_type() == at::kLong;
  const bool has_weights = tensors.size() > 2;
  if (!has_probabilities && (!has_classes || Deferred::of(target))) return {};
  if (has_weights && (tensors[2].dim() != 1 || tensors[2].dtype() != scores.dtype())) return {};
  TileCall call{op_, arguments_, {with_classes, has_classes ? rows : with_classes}};
  if (has_weights) call.dim_maps.push_back({kWhole});
  const int64_t reduction = take_reduction(call);
  ExpressionPtr losses = express(std::move(call), sizes, scores.scalar_type());
  if (reduction == at::Reduction::None) return finish(std::move(losses));

  at::Tensor total = total_of(std::move(losses));
  if (!total.defined()) return {};
  if (reduction == at::Reduction::Mean && has_probabilities) {
    total = total.div(c10::multiply_integers(sizes));
  } else if (reduction == at::Reduction::Mean) {
    const at::Tensor counts = target.ne(argument_named("ignore_index")->toInt());
    const at::Tensor weights = has_weights ? tensors[2].take(target.mul(counts)).mul(counts) : counts;
    const at::Tensor divisor = weights.sum(total.scalar_type());
    // With every target ignored, PyTorch's loss is NaN and its gradients are zero.
    total = total.div(divisor.masked_fill(divisor.eq(0), 1)).add(divisor.div(divisor).sub(1));
  }
  return {total.to(scores.scalar_type())};
}

}  // namespace slimgrad::detail::tiles
