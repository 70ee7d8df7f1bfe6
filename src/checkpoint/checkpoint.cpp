#include <ATen/EmptyTensor.h>
#include <c10/util/Exception.h>
#include <slimgrad/checkpoint.h>

#include <utility>

namespace slimgrad {
namespace detail {

const at::Tensor& argument_placeholder() {
  static const auto* const placeholder = new at::Tensor(at::detail::empty_cpu({0}, at::kFloat));
  return *placeholder;
}

std::vector<int64_t> segment_bounds(int64_t layers, int64_t segments) {
  TORCH_CHECK_VALUE(layers > 0, "slimgrad.checkpoint_sequential: there are no layers. Pass at least one.");
  TORCH_CHECK_VALUE(segments >= 1 && segments <= layers, "slimgrad.checkpoint_sequential: segments is ", segments,
                    ". Pass a number from 1 to the number of layers, ", layers, ".");
  std::vector<int64_t> bounds;
  for (int64_t i = 0; i <= segments; ++i) bounds.push_back(i * layers / segments);
  return bounds;
}

}  // namespace detail

LayerFunction::LayerFunction(torch::nn::AnyModule module) : module_(module.ptr()) {
  call_ = [module](const at::Tensor& input) mutable { return module.forward(input); };
  clone_ = [module = std::move(module)](const std::optional<at::Device>& device) { return module.clone(device); };
}

LayerFunction LayerFunction::clone(const std::optional<at::Device>& device) const {
  return clone_ ? clone_(device) : *this;
}

std::function<at::Tensor(const at::Tensor&)> checkpoint_sequential(const LayerList& layers, int64_t segments) {
  const std::vector<int64_t> bounds = detail::segment_bounds(std::ssize(layers), segments);
  std::vector<LayerFunction> parts;
  for (int64_t i = 0; i < segments; ++i) {
    std::vector<LayerFunction> part(layers.begin() + bounds[i], layers.begin() + bounds[i + 1]);
    parts.emplace_back(checkpoint([part = std::move(part)](at::Tensor x) {
      for (const LayerFunction& layer : part) x = layer(x);
      return x;
    }));
  }
  return [parts = std::move(parts)](const at::Tensor& input) {
    at::Tensor x = input;
    for (const LayerFunction& part : parts) x = part(x);
    return x;
  };
}

}  // namespace slimgrad
