#include "tiles/deferring.h"

#include <ATen/ExpandUtils.h>

#include "ops/backends.h"
#include "tiles/chain_builder.h"
#include "tiles/convolution.h"
#include "torch/intercept.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"

namespace slimgrad::detail::tiles {
namespace {

// A result is wide if it has this many times the elements of what it is computed from.
constexpr int64_t kWidening = 2;
constexpr int64_t kWideningOfBroadcast = 8;

/// The one device of the arguments, if tiles can be computed from them all.
std::optional<c10::Device> device_of(Arguments arguments) {
  std::optional<c10::Device> device;
  bool is_possible = true;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    is_possible =
        is_possible && (Deferred::of(tensor) || is_plain(tensor)) && !tensor.is_complex() && tensor.numel() > 0;
    if (!is_possible || (tensor.is_cpu() && tensor.dim() == 0)) return;
    is_possible = device.value_or(tensor.device()) == tensor.device();
    device = tensor.device();
  });
  return is_possible ? device : std::nullopt;
}

bool try_rule(const OperatorCall& call, const OpRule& rule, const Room& room) {
  const std::optional<c10::Device> device = device_of(call.arguments());
  if (!device) return false;
  const NoAutocast no_autocast;
  const std::vector<at::Tensor> results = ChainBuilder(call, rule, room, *device).build();
  if (results.empty()) return false;
  torch::jit::drop(call.stack, call.arguments().size());
  call.stack.insert(call.stack.end(), results.begin(), results.end());
  return true;
}

// Losses and dropout have rules although they only call other operators.
bool has_rule_before_decomposing(const OperatorCall& call, const OpRule& rule) {
  if (call.awaits_autocast() || (rule.tiles != Tiles::kClassLoss && rule.tiles != Tiles::kDropout)) return false;
  const at::Tensor& self = call.arguments()[0].toTensor();
  const c10::DeviceType device = self.device().type();
  return rule.tiles == Tiles::kDropout || self.element_size() >= 4 || !autocast_casts_inside_losses(device);
}

/// What an operator without a rule gets in the place of `tensor`, unless it needs the very tensor.
at::Tensor stand_in_for(const at::Tensor& tensor, ArgumentUse use) {
  constexpr int64_t kSmallPart = 4;
  const auto deferred = Deferred::of(tensor);
  if (deferred && use == ArgumentUse::kShapeOnly) {
    return View(tensor).of(stand_in_without_memory(deferred->base_bytes(), at::kByte, tensor.device()).storage());
  }
  if (deferred && use == ArgumentUse::kReads && kSmallPart * bytes_of(tensor) <= deferred->base_bytes()) {
    const BoundChain bound(reshaped(deferred->last_expression(), tensor.sizes()), {}, deferred->inputs(),
                           deferred->room(), tensor.device());
    if (at::Tensor part = try_in_tiles(bound); part.defined()) return part;
  }
  make_whole(tensor);
  return tensor;
}

bool handle_deferred(const OperatorCall& call) {
  const OpRule& rule = rule_of(call.op);
  const bool may_defer = rule.is_aten && is_ordinary_forward() && !call.announces_assignment();
  for_each_tensor(call.arguments(), [&](const at::Tensor& tensor) {
    const auto deferred = Deferred::of(tensor);
    if (deferred && (!may_defer || !deferred->expression(tensor))) deferred->make_whole(tensor);
  });
  std::optional<Room> room;
  for_each_tensor(call.arguments(), [&](const at::Tensor& tensor) {
    if (const auto deferred = Deferred::of(tensor); deferred && !room) room = deferred->room();
  });
  if (!room) return false;

  if (call.decomposes()) {
    // Interceptors never see a deferred tensor, only the ordinary ones among the calls that this one makes.
    if (!has_rule_before_decomposing(call, rule) || !try_rule(call, rule, *room)) call.proceed();
    return true;
  }
  if (rule.tiles != Tiles::kNever ? try_rule(call, rule, *room) : rule.is_view && Deferred::try_view(call)) return true;
  const size_t count = call.arguments().size();
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& argument = torch::jit::peek(call.stack, i, count);
    const bool needs_very_tensor =
        rule.is_view || (rule.is_in_place ? i == 0 : !rule.writes_in_training.empty());  // `set_` keeps any
    const ArgumentUse use = needs_very_tensor ? ArgumentUse::kMayRead : rule.uses[i];
    argument = replace_tensors(argument, [&](const at::Tensor& tensor) { return stand_in_for(tensor, use); })[0];
  }
  return false;
}

int64_t broadcast_bytes(Arguments arguments) {
  if (arguments.size() < 2 || !arguments[0].isTensor() || !arguments[1].isTensor()) return 0;
  const at::Tensor& a = arguments[0].toTensor();
  const at::Tensor& b = arguments[1].toTensor();
  if (!a.defined() || !b.defined() || !a.is_floating_point() || !at::are_expandable(a.sizes(), b.sizes())) return 0;
  const int64_t count = c10::multiply_integers(at::infer_size_dimvector(a.sizes(), b.sizes()));
  return count >= kWideningOfBroadcast * std::max(a.numel(), b.numel()) ? count * a.element_size() : 0;
}

int64_t selected_bytes(const at::Tensor& from, int64_t dim, const c10::IValue& index) {
  if (!index.isTensor() || !index.toTensor().defined() || dim < -from.dim() || dim >= from.dim()) return 0;
  const int64_t count = index.toTensor().numel();
  return from.size(dim) > 0 && count >= kWidening * from.size(dim) ? bytes_of(from) / from.size(dim) * count : 0;
}

}  // namespace

int64_t widened_bytes(const OpRule& rule, Arguments arguments) {
  switch (rule.tiles) {
    case Tiles::kPointwise:
      return rule.is_in_place ? 0 : broadcast_bytes(arguments);
    case Tiles::kProduct: {
      const at::Tensor& left = arguments[*rule.weight - 1].toTensor();
      const at::Tensor& right = arguments[*rule.weight].toTensor();
      if (left.dim() < 2 || right.dim() < 2 || left.numel() == 0 || right.size(-1) < kWidening * left.size(-1))
        return 0;
      return bytes_of(left) / left.size(-1) * right.size(-1);
    }
    case Tiles::kSelect:
      return arguments[1].isInt() ? selected_bytes(arguments[0].toTensor(), arguments[1].toInt(), arguments[2]) : 0;
    case Tiles::kIndex:
      return arguments[1].toListRef().size() == 1
                 ? selected_bytes(arguments[0].toTensor(), 0, arguments[1].toListRef()[0])
                 : 0;
    case Tiles::kConvolution:
      return convolution_bytes(arguments);
    default:
      return 0;
  }
}

bool try_deferring(const OperatorCall& call, const OpRule& rule, const Room& room) {
  if (Deferred::is_making_whole()) return false;
  if (rule.tiles == Tiles::kConvolution)
    return device_of(call.arguments()) && try_convolution_in_tiles(call.stack, room);
  set_deferred_handler(handle_deferred);
  return try_rule(call, rule, room);
}

}  // namespace slimgrad::detail::tiles
