// The rules of the operators that select, gather and scatter.
#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "ops/operator.h"
#include "tiles/chain_builder.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail::tiles {
namespace {

DimMap whole_along(int64_t dim, int64_t dims) {
  DimMap map(dims);
  std::iota(map.begin(), map.end(), 0);
  if (dim != kWhole) map[dim] = kWhole;
  return map;
}

bool is_index(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kLong && !Deferred::of(tensor);
}

bool is_within(const at::Tensor& index, int64_t size) {
  const OwnOperatorsGuard own;
  const auto [least, most] = index.aminmax();
  return least.item<int64_t>() >= 0 && most.item<int64_t>() < size;
}

bool differ_only_along(int64_t dim, at::IntArrayRef a, at::IntArrayRef b) {
  if (a.size() != b.size()) return false;
  at::DimVector sizes(a);
  sizes[dim] = b[dim];
  return at::IntArrayRef(sizes) == b;
}

/// The indices on the CPU, one for each leading dimension of `self`, broadcast and not negative. Empty if they aren't
/// all there, or are out of range.
std::vector<at::Tensor> leading_indices(const at::Tensor& self, c10::ArrayRef<c10::IValue> given) {
  const OwnOperatorsGuard own;
  std::vector<at::Tensor> indices;
  for (const c10::IValue& each : given) {
    if (!each.isTensor() || !each.toTensor().defined() || Deferred::of(each.toTensor())) return {};
    const at::Tensor& index = each.toTensor();
    const auto left = self.sizes().slice(std::min<size_t>(indices.size(), self.dim()));
    if (is_index(index) && !left.empty()) {
      indices.push_back(at::where(index.lt(0), index.add(left[0]), index).cpu());
      if (!is_within(indices.back(), left[0])) return {};
    } else if (index.scalar_type() == at::kBool && index.dim() > 0 && index.dim() <= std::ssize(left) &&
               index.sizes() == left.slice(0, index.dim())) {
      for (const at::Tensor& column : index.cpu().nonzero().unbind(1)) indices.push_back(column);
    } else {
      return {};
    }
  }
  return at::expand_outplace(indices);
}

}  // namespace

ExpressionPtr ChainBuilder::selection(const at::Tensor& from, int64_t dim, const at::Tensor& index) {
  static const auto op = operator_named("aten::index_select");
  if (index.is_cpu() && !is_within(index, from.size(dim))) return nullptr;  // PyTorch raises its error now
  at::DimVector sizes(from.sizes());
  sizes[dim] = index.numel();
  return express({op, {from, dim, index}, {whole_along(dim, from.dim()), DimMap{dim}}}, sizes, from.scalar_type(),
                 Expression::Kind::kSelect);
}

ChainBuilder::Results ChainBuilder::select() {
  const at::Tensor& self = tensor_at(0);
  const at::Tensor& index = tensor_at(2);
  if (!arguments_[1].isInt() || self.dim() == 0 || index.dim() != 1 || !is_index(index)) return {};
  return finish(selection(self, at::maybe_wrap_dim(arguments_[1].toInt(), self.dim()), index));
}

ExpressionPtr ChainBuilder::gathering(ExpressionPtr from, int64_t dim, const at::Tensor& index) {
  static const auto op = operator_named("aten::gather");
  const at::ScalarType dtype = from->dtype;
  TileCall call{op, {index, dim, index, false}, {whole_along(dim, index.dim()), whole_along(kWhole, index.dim())}};
  return call_expression(Expression::Kind::kOperator, std::move(call), index.sizes(), dtype,
                         {std::move(from), input(index)});
}

ChainBuilder::Results ChainBuilder::gather() {
  const at::Tensor& self = tensor_at(0);
  const at::Tensor& index = tensor_at(2);
  if (!arguments_[1].isInt() || arguments_[3].toBool() || self.dim() == 0 || !is_index(index)) return {};
  const int64_t dim = at::maybe_wrap_dim(arguments_[1].toInt(), self.dim());
  return differ_only_along(dim, self.sizes(), index.sizes()) ? finish(gathering(input(self), dim, index)) : Results();
}

// Which rows of a deferred tensor to compute must be known on the host, as the size of a mask's result must anyway.
ChainBuilder::Results ChainBuilder::index() {
  const at::Tensor& self = tensor_at(0);
  const auto given = arguments_[1].toListRef();
  if (!Deferred::of(self)) {
    if (given.size() != 1 || !given[0].isTensor()) return {};
    const at::Tensor& index = given[0].toTensor();
    if (!index.defined() || !is_index(index) || index.dim() != 1 || !self.is_contiguous()) return {};
    return finish(selection(self, 0, at::where(index.lt(0), index.add(self.size(0)), index)));
  }

  const std::vector<at::Tensor> indices = leading_indices(self, given);
  const bool picks_elements = std::ssize(indices) == self.dim();
  const size_t row_dims = indices.size() - (picks_elements ? 1 : 0);
  if (indices.empty() || row_dims == 0 || indices[0].numel() == 0) return {};
  at::DimVector matrix_sizes{c10::multiply_integers(self.sizes().slice(0, row_dims))};
  matrix_sizes.append(self.sizes().begin() + row_dims, self.sizes().end());
  if (indices[0].numel() > 2 * matrix_sizes[0]) return {};
  at::Tensor rows;
  at::Tensor columns;
  {
    const OwnOperatorsGuard own;
    rows = at::zeros(indices[0].sizes(), indices[0].options());
    for (size_t dim = 0; dim < row_dims; ++dim) rows.mul_(self.sizes()[dim]).add_(indices[dim]);
    if (picks_elements) columns = indices.back().reshape({-1, 1}).to(device_);
  }
  const auto* const first = rows.const_data_ptr<int64_t>();
  const ExpressionPtr picked = picked_rows(reshaped(input(self), matrix_sizes), {first, first + rows.numel()});
  at::DimVector sizes(rows.sizes());
  sizes.append(self.sizes().begin() + indices.size(), self.sizes().end());
  return finish(reshaped(picks_elements ? gathering(picked, 1, columns) : picked, sizes));
}

ChainBuilder::Results ChainBuilder::scatter_add() {
  const at::Tensor& self = tensor_at(0);
  const at::Tensor& source = tensor_at(3);
  at::Tensor index = tensor_at(2);
  if (!arguments_[1].isInt() || self.dim() == 0 || Deferred::of(self) || !is_index(index) ||
      self.dtype() != source.dtype()) {
    return {};
  }
  const int64_t dim = at::maybe_wrap_dim(arguments_[1].toInt(), self.dim());
  if (!differ_only_along(dim, self.sizes(), source.sizes())) return {};
  if (rule_.tiles == Tiles::kIndexAdd) {
    if (index.dim() != 1 || index.numel() != source.size(dim)) return {};
    at::DimVector sizes(source.dim(), 1);
    sizes[dim] = index.numel();
    index = index.view(sizes).expand_as(source);
  }
  if (index.sizes() != source.sizes()) return {};
  ExpressionPtr terms = input(source);
  Reduction scatter{Reduction::Kind::kScatterAdd, input(index), dim, at::DimVector(self.sizes())};
  const at::Tensor sums = try_in_tiles(bind(std::move(terms), std::move(scatter)));
  if (!sums.defined()) return {};
  const c10::IValue* const alpha = argument_named("alpha");
  const c10::Scalar factor = alpha != nullptr ? alpha->toScalar() : c10::Scalar(1);
  return {rule_.is_in_place ? self.add_(sums, factor) : self.add(sums, factor)};
}

}  // namespace slimgrad::detail::tiles
