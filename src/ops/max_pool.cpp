// Max-pooling that keeps no input, and a byte for each output. See Note [Our operators].
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/ops/max_pool3d_with_indices_backward.h>
#include <torch/library.h>

#include "kernels/geometry.h"
#include "kernels/pooling.h"
#include "ops/operations.h"
#include "ops/operator.h"

namespace slimgrad::detail {
namespace {

Pool checked_pool(const at::Tensor& self, at::IntArrayRef kernel, at::IntArrayRef stride, at::IntArrayRef padding,
                  at::IntArrayRef dilation, bool ceil_mode) {
  PoolOptions options;
  options.kernel = kernel;
  options.stride = stride;
  options.padding = padding;
  options.dilation = dilation;
  options.ceil_mode = ceil_mode;
  auto pool = Pool::of(self, options);
  TORCH_CHECK_VALUE(pool, "slimgrad::max_pool: can't pool an input of size ", self.sizes(),
                    " with kernel_size=", kernel, ", stride=", stride, ", padding=", padding,
                    " and dilation=", dilation, ". Call slimgrad.nn.functional, which takes all that PyTorch does.");
  return *std::move(pool);
}

class MaxPoolBackward final : public BackwardNode {
 public:
  MaxPoolBackward(Pool pool, const at::Tensor& input) : pool_(std::move(pool)), input_(Geometry::of(input)) {}
  std::string name() const override { return "SlimMaxPoolBackward"; }

 private:
  variable_list backward(const variable_list& grads) override {
    const at::Tensor& grad = grads[0];
    const at::Tensor positions = saved(0);
    const bool is_3d = pool_.options.kernel.size() == 3;
    if (grad.is_cpu() && allows_fast_backward(grad) && positions.scalar_type() == at::kByte &&
        !(is_3d && has_special_layout(grad))) {
      return {pool_gradient_cpu(pool_, grad, positions)};
    }
    const auto& [kernel, stride, padding, dilation, ceil_mode] = pool_.options;
    const auto formula = is_3d ? at::max_pool3d_with_indices_backward : at::max_pool2d_with_indices_backward;
    const at::Tensor indices = pool_indices(pool_, positions);
    return {formula(grad, standing_in_for(0, input_.empty()), kernel, stride, padding, dilation, ceil_mode, indices)};
  }

  Pool pool_;
  Geometry input_;
};

std::tuple<at::Tensor, at::Tensor> max_pool_kernel(const at::Tensor& self, at::IntArrayRef kernel,
                                                   at::IntArrayRef stride, at::IntArrayRef padding,
                                                   at::IntArrayRef dilation, bool ceil_mode) {
  const KernelGuard guard;
  return pool_maxima(checked_pool(self, kernel, stride, padding, dilation, ceil_mode), self);
}

std::tuple<at::Tensor, at::Tensor> max_pool_autograd(const at::Tensor& self, at::IntArrayRef kernel,
                                                     at::IntArrayRef stride, at::IntArrayRef padding,
                                                     at::IntArrayRef dilation, bool ceil_mode) {
  const auto node =
      make_backward<MaxPoolBackward>({self}, checked_pool(self, kernel, stride, padding, dilation, ceil_mode), self);
  const auto [output, positions] = max_pool_kernel(self, kernel, stride, padding, dilation, ceil_mode);
  if (node) node->save(positions);
  set_backward(output, node);
  return {output, positions};
}

// Spells out PyTorch's shorthands: one value for all dimensions, and no stride for the kernel's size. A 1-D pool
// becomes a 2-D one over a single row, as it does there.
PoolOptions spelled_out_pool_options(c10::ArrayRef<c10::IValue> arguments, size_t dims) {
  const auto spell_out = [&](const c10::IValue& argument, int64_t for_single_row) {
    at::DimVector values = argument.toDimVector();
    if (values.size() == 1) values.assign(dims, int64_t{values[0]});
    if (values.size() != dims) return at::DimVector();
    if (dims == 1) values.insert(values.begin(), for_single_row);
    return values;
  };
  const c10::IValue& stride = arguments[2].toListRef().empty() ? arguments[1] : arguments[2];
  return {spell_out(arguments[1], 1), spell_out(stride, 1), spell_out(arguments[3], 0), spell_out(arguments[4], 1),
          arguments[5].toBool()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  define_operator(library,
                  "max_pool(Tensor self, int[] kernel_size, int[] stride, int[] padding, int[] dilation, "
                  "bool ceil_mode) -> (Tensor output, Tensor positions)",
                  max_pool_kernel, max_pool_autograd);
}

bool substitute_max_pool(torch::jit::Stack& stack, size_t dims, bool with_indices) {
  const auto arguments = torch::jit::last(stack, 6);
  const at::Tensor& self = arguments[0].toTensor();
  if (!is_ordinary_and_trained(self) || self.dim() < 2) return false;
  const at::Tensor input = dims == 1 ? self.unsqueeze(-2) : self;
  const auto pool = Pool::of(input, spelled_out_pool_options(arguments, dims));
  if (!pool) return false;

  static const auto max_pool = operator_named("slimgrad::max_pool");
  const auto& [kernel, stride, padding, dilation, ceil_mode] = pool->options;
  const auto results = call_operator(max_pool, input, at::IntArrayRef(kernel), at::IntArrayRef(stride),
                                     at::IntArrayRef(padding), at::IntArrayRef(dilation), ceil_mode);
  const auto in_shape = [&](const at::Tensor& result) { return dims == 1 ? result.squeeze(-2) : result; };
  const at::Tensor output = in_shape(results[0].toTensor());
  if (!with_indices) return replace_arguments(stack, 6, output);
  return replace_arguments(stack, 6, output, in_shape(pool_indices(*pool, results[1].toTensor())));
}

}  // namespace slimgrad::detail
