// What all rules share, and the rules of pointwise operators, reductions and products.
#include "tiles/chain_builder.h"

#include <ATen/ExpandUtils.h>
#include <ATen/InferSize.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/ones.h>

#include <numeric>

#include "ops/operator.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail::tiles {
namespace {

DimMap broadcast_map(at::IntArrayRef from, at::IntArrayRef to) {
  DimMap map;
  for (size_t dim = 0; dim < from.size(); ++dim) {
    map.push_back(from[dim] == 1 ? kWhole : static_cast<int64_t>(to.size() - from.size() + dim));
  }
  return map;
}

bool is_permuted(const at::Tensor& tensor) {
  int64_t last = std::numeric_limits<int64_t>::max();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) == 1 || tensor.stride(dim) == 0) continue;
    if (tensor.stride(dim) > std::exchange(last, tensor.stride(dim))) return true;
  }
  return false;
}

// A pointwise result is laid out like the first argument that has a layout.
bool gives_contiguous_result(at::TensorList arguments, at::IntArrayRef sizes) {
  const at::Tensor& first = arguments[0];
  const bool first_decides = first.sizes() == sizes && std::ranges::count(first.strides(), 0) == 0;
  return first_decides ? !is_permuted(first) : std::ranges::none_of(arguments, is_permuted);
}

/// The operator with the same arguments and a name without the last underscore. `pow` calls that overload otherwise.
std::optional<c10::OperatorHandle> functional_twin(const c10::FunctionSchema& schema) {
  const auto is_alike = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
  for (const std::string& overload : {schema.overload_name(), "Tensor_" + schema.overload_name()}) {
    const auto twin =
        c10::Dispatcher::singleton().findSchema({schema.name().substr(0, schema.name().size() - 1), overload});
    if (twin && std::ranges::equal(twin->schema().arguments(), schema.arguments(), is_alike)) return twin;
  }
  return std::nullopt;
}

}  // namespace

ChainBuilder::ChainBuilder(const OperatorCall& call, const OpRule& rule, Room room, c10::Device device)
    : op_(call.op), rule_(rule), arguments_(call.arguments().vec()), room_(std::move(room)), device_(device) {}

std::vector<at::Tensor> ChainBuilder::build() {
  switch (rule_.tiles) {
    case Tiles::kPointwise:
      return pointwise();
    case Tiles::kAlongDims:
      return along_dims();
    case Tiles::kSum:
    case Tiles::kMean:
      return sum_or_mean();
    case Tiles::kProduct:
      return product();
    case Tiles::kReshape:
      return reshape();
    case Tiles::kConcatenation:
      return concatenation();
    case Tiles::kSelect:
      return select();
    case Tiles::kIndex:
      return index();
    case Tiles::kGather:
      return gather();
    case Tiles::kScatterAdd:
    case Tiles::kIndexAdd:
      return scatter_add();
    case Tiles::kElementLoss:
      return element_loss();
    case Tiles::kClassLoss:
      return class_loss();
    case Tiles::kDropout:
      return dropout();
    default:
      return {};
  }
}

const c10::IValue* ChainBuilder::argument_named(std::string_view name) const {
  const auto position = op_.schema().argumentIndexWithName(name);
  return position && !arguments_[*position].isNone() ? &arguments_[*position] : nullptr;
}

std::vector<at::Tensor> ChainBuilder::tensor_arguments() const {
  std::vector<at::Tensor> tensors;
  for_each_tensor(arguments_, [&](const at::Tensor& tensor) {
    if (!is_wrapped_number(tensor)) tensors.push_back(tensor);
  });
  return tensors;
}

// A call on tensors of `length` in each dimension promotes and checks types as the real one would.
std::vector<at::ScalarType> ChainBuilder::result_types(const TileCall& call, int64_t length) const {
  const OwnOperatorsGuard own;
  const DimMap* map = call.dim_maps.data();
  torch::jit::Stack stack = replace_tensors(call.arguments, [&](const at::Tensor& tensor) {
    if (is_wrapped_number(tensor)) return tensor;
    at::DimVector sizes;
    for (const int64_t along : *map++)
      sizes.push_back(along == kWhole ? std::min(length, tensor.sizes()[sizes.size()]) : 1);
    return at::ones(sizes, tensor.options());
  });
  call.op.callBoxed(stack);
  std::vector<at::ScalarType> types;
  for (const c10::IValue& result : stack) {
    const bool is_possible = result.isTensor() && is_plain(result.toTensor()) &&
                             result.toTensor().device() == device_ && !result.toTensor().is_complex();
    if (!is_possible) return {};
    types.push_back(result.toTensor().scalar_type());
  }
  return types;
}

ExpressionPtr ChainBuilder::input(const at::Tensor& tensor, bool is_weight) {
  if (const auto deferred = Deferred::of(tensor)) {
    inputs_.insert(inputs_.end(), deferred->inputs().begin(), deferred->inputs().end());
    has_narrow_argument_ = has_narrow_argument_ || deferred->is_narrow();
    if (!deferred->is_narrow()) widest_argument_bytes_ = std::max(widest_argument_bytes_, bytes_of(tensor));
    return deferred->last_expression();
  }
  const int64_t most_copied_bytes = is_weight ? room_.budget_bytes / 4 : std::numeric_limits<int64_t>::max();
  return inputs_.emplace_back(HeldInput::hold(tensor, most_copied_bytes))->expression();
}

ExpressionPtr ChainBuilder::express(TileCall call, at::IntArrayRef sizes, at::ScalarType dtype, Expression::Kind kind) {
  std::vector<ExpressionPtr> inputs;
  for_each_tensor(call.arguments, [&](const at::Tensor& tensor) {
    const bool is_weight = rule_.tiles == Tiles::kProduct && inputs.size() + 1 == call.dim_maps.size();
    if (!is_wrapped_number(tensor)) inputs.push_back(input(tensor, is_weight));
  });
  return call_expression(kind, std::move(call), sizes, dtype, std::move(inputs));
}

BoundChain ChainBuilder::bind(ExpressionPtr root, Reduction reduction) const {
  return {std::move(root), std::move(reduction), inputs_, room_, device_};
}

ChainBuilder::Outcome ChainBuilder::outcome_of(const Chain& chain) const {
  constexpr size_t kMostExpressions = 96;
  const Expression& root = chain.root();
  if (root.bytes() == 0 || chain.expressions().size() > kMostExpressions) return Outcome::kWhole;

  // A linear layer's narrow result waits, since an adapter is about to read the same wide tensor. Their sum then takes
  // one pass over the tiles, and not two.
  if (has_narrow_argument_ && widest_argument_bytes_ == 0) {
    const bool may_wait = is_matrix_product(root) || rule_.tiles == Tiles::kPointwise;
    return may_wait && 2 * root.bytes() <= chain.widest_bytes() ? Outcome::kWaits : Outcome::kWhole;
  }
  const bool reduces = rule_.tiles != Tiles::kPointwise && rule_.tiles != Tiles::kIndex;
  const bool has_shrunk = reduces && 2 * root.bytes() <= widest_argument_bytes_;
  // A mask has few bytes, but is about to meet a tensor with as many elements.
  if (!has_shrunk && room_.is_wide(std::max(root.bytes(), 2 * root.whole().numel()))) return Outcome::kDeferred;
  return is_matrix_product(root) ? Outcome::kWaits : Outcome::kInTiles;
}

ChainBuilder::Results ChainBuilder::finish(ExpressionPtr result) {
  if (!result) return {};
  const BoundChain bound = bind(std::move(result));
  const Outcome outcome = outcome_of(bound.chain);
  if (outcome == Outcome::kWhole) return {};
  if (outcome != Outcome::kInTiles) return {Deferred::make(bound, /*is_narrow=*/outcome == Outcome::kWaits)};
  at::Tensor tensor = try_in_tiles(bound);
  return tensor.defined() ? Results{std::move(tensor)} : Results();
}

at::Tensor ChainBuilder::total_of(ExpressionPtr terms) {
  if (!terms || !c10::isFloatingType(terms->dtype) || widest_argument_bytes_ == 0) return {};
  return try_in_tiles(bind(std::move(terms), {Reduction::Kind::kSum}));
}

ExpressionPtr ChainBuilder::broadcast(TileCall call) {
  const std::vector<at::Tensor> tensors = tensor_arguments();
  at::DimVector sizes;
  for (const at::Tensor& tensor : tensors) sizes = at::infer_size_dimvector(sizes, tensor.sizes());
  const c10::IValue* const format = argument_named("memory_format");
  const at::MemoryFormat layout = format != nullptr ? format->toMemoryFormat() : at::MemoryFormat::Preserve;
  if (layout != at::MemoryFormat::Contiguous &&
      (layout != at::MemoryFormat::Preserve || !gives_contiguous_result(tensors, sizes))) {
    return nullptr;
  }
  for (const at::Tensor& tensor : tensors) call.dim_maps.push_back(broadcast_map(tensor.sizes(), sizes));
  const std::vector<at::ScalarType> types = result_types(call);
  return types.size() == 1 ? express(std::move(call), sizes, types[0]) : nullptr;
}

// A deferred tensor that is no view is contiguous, so a permuted result is a view of one.
ChainBuilder::Results ChainBuilder::pointwise_in_memory_order() {
  const at::Tensor first = tensor_arguments()[0];
  const auto is_covered = [&](const at::Tensor& other) { return at::is_expandable_to(other.sizes(), first.sizes()); };
  const c10::IValue* const format = argument_named("memory_format");
  if (!Deferred::of(first) || !is_permuted(first) || std::ranges::count(first.strides(), 0) > 0 ||
      !std::ranges::all_of(tensor_arguments(), is_covered) ||
      (format != nullptr && format->toMemoryFormat() != at::MemoryFormat::Preserve)) {
    return {};
  }
  at::DimVector order(first.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return first.stride(dim); });
  at::DimVector back(order.size());
  for (int64_t dim = 0; dim < first.dim(); ++dim) back[order[dim]] = dim;
  torch::jit::Stack stack = replace_tensors(arguments_, [&](at::Tensor tensor) {
    if (tensor.dim() == 0) return tensor;
    while (tensor.dim() < first.dim()) tensor = tensor.unsqueeze(0);
    return tensor.permute(order);
  });
  op_.callBoxed(stack);
  at::Tensor result = stack[0].toTensor().permute(back);
  forget_base(result);
  return {std::move(result)};
}

// An operator in place is its twin without the underscore, and the tensor takes the new expression.
ChainBuilder::Results ChainBuilder::pointwise() {
  if (!rule_.is_in_place) {
    ExpressionPtr result = broadcast({op_, arguments_});
    return result ? finish(std::move(result)) : pointwise_in_memory_order();
  }
  const at::Tensor& self = tensor_at(0);
  const auto deferred = Deferred::of(self);
  const auto twin = deferred ? functional_twin(op_.schema()) : std::nullopt;
  ExpressionPtr result = twin ? broadcast({*twin, arguments_}) : nullptr;
  if (!result || self.sizes() != at::IntArrayRef(result->sizes) || result->dtype != self.scalar_type() ||
      !deferred->may_write(self, *result)) {
    return {};
  }
  deferred->write(self, std::move(result), inputs_);
  return {self};
}

ChainBuilder::Results ChainBuilder::along_dims() {
  const c10::IValue* const named = argument_named("dim");
  const at::Tensor& self = tensor_at(0);
  if (named == nullptr || (!named->isInt() && !named->isIntList()) || tensor_arguments().size() != 1) return {};
  std::vector<int64_t> dims = named->isInt() ? std::vector{named->toInt()} : named->toIntVector();
  at::maybe_wrap_dims(dims, self.dim());
  if (dims.empty()) return {};
  const c10::IValue* const keeps = argument_named("keepdim");
  const c10::IValue* const count = argument_named("k");

  TileCall call{op_, arguments_, {DimMap()}};
  at::DimVector sizes;
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    const bool is_whole = std::ranges::count(dims, dim) > 0;
    call.dim_maps[0].push_back(is_whole ? kWhole : std::ssize(sizes));
    if (is_whole && keeps != nullptr) {
      if (keeps->toBool()) sizes.push_back(1);
    } else {
      sizes.push_back(is_whole && count != nullptr ? count->toInt() : self.size(dim));
    }
  }
  Results results;
  const std::vector<at::ScalarType> types =
      result_types(call, std::max<int64_t>(count != nullptr ? count->toInt() : 0, 2));
  for (; call.result < types.size(); ++call.result) {
    const Results one = finish(express(call, sizes, types[call.result]));
    if (one.empty()) return {};
    results.push_back(one[0]);
  }
  return results;
}

ChainBuilder::Results ChainBuilder::sum_or_mean() {
  const at::Tensor& self = tensor_at(0);
  const c10::IValue* const dims = argument_named("dim");
  const c10::IValue* const keeps = argument_named("keepdim");
  const c10::IValue* const dtype = argument_named("dtype");
  if (dims != nullptr && (!dims->isIntList() || !dims->toListRef().empty())) return along_dims();
  if (dtype != nullptr && dtype->toScalarType() != self.scalar_type() &&
      dtype->toScalarType() != sum_type(self.scalar_type())) {
    return {};
  }
  at::Tensor total = total_of(input(self));
  if (!total.defined()) return {};
  if (rule_.tiles == Tiles::kMean) total = total.div(self.numel());
  if (keeps != nullptr && keeps->toBool()) total = total.reshape(at::DimVector(self.dim(), 1));
  return {dtype != nullptr ? total.to(dtype->toScalarType()) : total.to(self.scalar_type())};
}

ChainBuilder::Results ChainBuilder::product() {
  const std::vector<at::Tensor> tensors = tensor_arguments();
  const at::Tensor& left = tensors.end()[-2];
  const at::Tensor& right = tensors.back();
  const int64_t dims = op_.operator_name().name.starts_with("aten::b") ? 3 : 2;
  const auto has_lefts_type = [&](const at::Tensor& tensor) { return tensor.dtype() == left.dtype(); };
  if (argument_named("out_dtype") != nullptr || left.dim() != dims || right.dim() != dims ||
      !left.is_floating_point() || left.size(-1) != right.size(-2) || (dims == 3 && left.size(0) != right.size(0)) ||
      !std::ranges::all_of(tensors, has_lefts_type)) {
    return {};
  }
  at::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  TileCall call{op_, arguments_};
  bool is_scaled = false;
  if (tensors.size() == 3) {
    if (!at::is_expandable_to(tensors[0].sizes(), sizes)) return {};
    call.dim_maps.push_back(broadcast_map(tensors[0].sizes(), sizes));
    is_scaled = !argument_named("alpha")->toScalar().equal(1) || !argument_named("beta")->toScalar().equal(1);
  }
  call.dim_maps.push_back(dims == 3 ? DimMap{0, 1, kWhole} : DimMap{0, kWhole});
  call.dim_maps.push_back(dims == 3 ? DimMap{0, kWhole, 2} : DimMap{kWhole, 1});
  return finish(express(std::move(call), sizes, left.scalar_type(),
                        is_scaled ? Expression::Kind::kOperator : Expression::Kind::kProduct));
}

ChainBuilder::Results ChainBuilder::reshape() {
  const at::Tensor& self = tensor_at(0);
  if (!self.is_contiguous()) return {};
  const at::DimVector sizes = at::infer_size_dv(arguments_[1].toDimVector(), self.numel());
  return {Deferred::make(bind(reshaped(input(self), sizes)), Deferred::of(self)->is_narrow())};
}

ChainBuilder::Results ChainBuilder::concatenation() {
  const std::vector<at::Tensor> tensors = tensor_arguments();
  if (!arguments_[1].isInt() || tensors[0].dim() == 0) return {};
  const int64_t dim = at::maybe_wrap_dim(arguments_[1].toInt(), tensors[0].dim());
  at::DimVector sizes(tensors[0].sizes());
  int64_t length = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() != std::ssize(sizes) || tensor.dtype() != tensors[0].dtype() || is_permuted(tensor)) return {};
    length += sizes[dim] = tensor.size(dim);
    if (tensor.sizes() != at::IntArrayRef(sizes)) return {};
  }
  sizes[dim] = length;
  DimMap map(sizes.size());
  std::iota(map.begin(), map.end(), 0);
  map[dim] = kWhole;
  return finish(express({op_, arguments_, std::vector(tensors.size(), map)}, sizes, tensors[0].scalar_type()));
}

// On the CPU the mask is drawn whole, as PyTorch draws it, and kept as bits. An accelerator's kernel has no such mode.
ChainBuilder::Results ChainBuilder::dropout() {
  static const auto draw = operator_named("slimgrad::dropout_mask");
  static const auto multiply = c10::Dispatcher::singleton().findSchemaOrThrow("aten::mul", "Tensor");
  const at::Tensor& self = tensor_at(0);
  const double p = arguments_[1].toDouble();
  if (!arguments_[2].toBool() || p <= 0 || p >= 1 || !self.is_cpu() || !self.is_contiguous() ||
      !self.is_floating_point()) {
    return {};
  }
  const at::Tensor bits =
      call_operator(draw, self.sizes(), self.strides(), p, self.scalar_type(), device_, std::nullopt)[0].toTensor();
  const DimMap map = broadcast_map(self.sizes(), self.sizes());
  std::vector<ExpressionPtr> factors{input(self), dropout_noise(input(bits), self.sizes(), self.scalar_type(), p)};
  const ExpressionPtr result = call_expression(Expression::Kind::kOperator, {multiply, {self, self}, {map, map}},
                                               self.sizes(), self.scalar_type(), std::move(factors));
  return {Deferred::make(bind(result), Deferred::of(self)->is_narrow())};  // the numbers are drawn, so no way back
}

}  // namespace slimgrad::detail::tiles
