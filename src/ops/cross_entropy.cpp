// Cross-entropy that keeps the logits and no second tensor of their size. See Note [Our operators].
//
// The operator takes the log-softmax of a few rows at a time, with PyTorch's kernels, and returns only what the loss
// reads of it: each target's log-probability and, for label smoothing, the sum over the classes. PyTorch's own
// operators reduce those, over all rows at once, so the sums come out in its order.
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gather.h>
#include <ATen/ops/nll_loss_nd.h>
#include <ATen/ops/zeros.h>
#include <slimgrad/bytes.h>
#include <torch/library.h>

#include <algorithm>

#include "ops/backends.h"
#include "ops/operations.h"
#include "ops/operator.h"
#include "rules/node_rules.h"
#include "torch/autograd_state.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kClassDim = 1;

// CUDA's log-softmax sums in an order that depends on a row's address modulo this many bytes. In blocks that start at
// multiples of eight rows, each row lies as it does in the whole.
constexpr uintptr_t kRowAlignment = 16;
constexpr int64_t kAlignedRows = 8;

// Enough rows for every thread, few enough to stay in its cache, and a small part of the whole.
int64_t rows_per_block(const at::Tensor& logits) {
  constexpr int64_t kBytesPerThread = int64_t{256} * 1024;
  const int64_t rows = logits.size(0);
  const int64_t row_bytes = logits.numel() / rows * logits.element_size();
  if (!logits.is_cpu()) {
    constexpr int64_t kBytesWorthALaunch = int64_t{128} * 1024 * 1024;
    const int64_t wanted = std::min(rows / 8, kBytesWorthALaunch / row_bytes);
    return std::min(rows, std::max(wanted / kAlignedRows * kAlignedRows, kAlignedRows));
  }
  const int64_t cached = at::get_num_threads() * std::max<int64_t>(1, kBytesPerThread / row_bytes);
  return std::min(cached, std::max<int64_t>(1, rows / 8));
}

// The order in which ATen sums over the classes depends on the shape, unless it is two or more rows of a matrix.
int64_t rows_per_summed_block(const at::Tensor& logits) {
  return logits.dim() == 2 ? std::min(logits.size(0), std::max<int64_t>(2, rows_per_block(logits))) : logits.size(0);
}

at::Tensor empty_block(const at::Tensor& logits, int64_t rows) {
  at::DimVector sizes(logits.sizes());
  sizes[0] = rows;
  return at::empty(sizes, logits.options());
}

at::Tensor along_classes(const at::Tensor& weight, const at::Tensor& values) {
  std::vector<int64_t> sizes(values.dim(), 1);
  sizes[kClassDim] = weight.size(0);
  return weight.view(sizes);
}

at::Tensor times_class_weights(const at::Tensor& values, const at::Tensor& weight) {
  return weight.defined() ? values * along_classes(weight, values) : values;
}

// A few rows at a time, since the kernel copies what isn't contiguous.
void write_log_softmax(const at::Tensor& log_probs, const at::Tensor& logits, int64_t most_rows) {
  for (int64_t first = 0; first < logits.size(0); first += most_rows) {
    at::Tensor block = log_probs.slice(0, first, first + most_rows);
    at::_log_softmax_out(block, logits.slice(0, first, first + most_rows), kClassDim, /*half_to_float=*/false);
  }
}

// `classes` and both results have the logits' shape with a single class. Without `with_sums` the second is empty.
std::tuple<at::Tensor, at::Tensor> cross_entropy_kernel(const at::Tensor& logits, const at::Tensor& classes,
                                                        const std::optional<at::Tensor>& weight, bool with_sums) {
  TORCH_CHECK_VALUE(logits.dim() >= 2 && logits.numel() > 0, "slimgrad::cross_entropy: can't take logits of size ",
                    logits.sizes(), ". Call slimgrad.nn.functional, which takes all that PyTorch does.");
  const KernelGuard guard;
  const at::Tensor picked = at::empty(classes.sizes(), logits.options());
  const at::Tensor sums = with_sums ? at::empty(classes.sizes(), logits.options()) : at::empty({0}, logits.options());
  const int64_t most_rows = with_sums ? rows_per_summed_block(logits) : rows_per_block(logits);
  const at::Tensor log_probs_buffer = empty_block(logits, most_rows);
  for (int64_t next = 0; next < logits.size(0); next += most_rows) {
    // A sum's order depends on the rows, so there the last block overlaps the one before.
    const int64_t first = with_sums ? std::min(next, logits.size(0) - most_rows) : next;
    const int64_t rows = std::min(most_rows, logits.size(0) - first);
    const at::Tensor log_probs = log_probs_buffer.narrow(0, 0, rows);
    const auto block = [&](const at::Tensor& x) { return x.narrow(0, first, rows); };
    write_log_softmax(log_probs, block(logits), rows_per_block(logits));
    at::Tensor picked_block = block(picked);
    at::gather_out(picked_block, log_probs, kClassDim, block(classes));
    if (!with_sums) continue;
    if (weight && weight->defined()) log_probs.mul_(along_classes(*weight, log_probs));
    block(sums).copy_(log_probs.sum(kClassDim, /*keepdim=*/true));
  }
  return {picked, sums};
}

class CrossEntropyBackward final : public BackwardNode, public SelfDescribedNode {
 public:
  explicit CrossEntropyBackward(int64_t block_bytes) : block_bytes_(block_bytes) {}

  std::string name() const override { return "SlimCrossEntropyBackward"; }
  [[nodiscard]] Memory memory() const override {
    const int64_t blocks = has_16_bits_on_cpu(*this) ? 4 : 2;  // log-probabilities, their gradient, and scatter's copy
    return {NodeRule::Result::kNew, num_outputs(), blocks * block_bytes_};
  }

 private:
  enum Saved { kLogits, kClasses, kWeight };
  // The log-probabilities are an output only to second derivatives, whose gradients must join the others there, before
  // the log-softmax's backward, to round as PyTorch's do.
  enum Output { kPicked, kSums, kLogProbs };

  variable_list backward(const variable_list& grads) override {
    const bool fast = !derived_.defined() && allows_fast_backward(grads[kPicked]) &&
                      (!grads[kSums].defined() || allows_fast_backward(grads[kSums]));
    return {fast ? backward_by_blocks(grads) : backward_at_once(grads)};
  }

  at::Tensor backward_by_blocks(const variable_list& grads) {
    // A view would hold its base, and writing through it would bump a version that others may check.
    const at::Tensor logits = saved(kLogits).variable_data();
    const at::Tensor classes = saved(kClasses);
    const at::Tensor weight = saved(kWeight);
    if (!backward_keeps_graph()) release(kLogits);

    const KernelGuard guard;
    // Memory that PyTorch doesn't own, or has lent to NumPy, isn't resizable.
    const bool is_ours = logits.storage().use_count() == 1 && logits.storage().resizable();
    const bool is_aligned =
        logits.is_cpu() || reinterpret_cast<uintptr_t>(logits.const_data_ptr()) % kRowAlignment == 0;
    const at::Tensor result =
        is_ours && is_aligned && logits.is_contiguous() ? logits : at::empty(logits.sizes(), logits.options());
    const int64_t most_rows = rows_per_block(logits);
    const at::Tensor log_probs_buffer = empty_block(logits, most_rows);
    const at::Tensor grad_buffer = empty_block(logits, most_rows).zero_();
    for (int64_t first = 0; first < logits.size(0); first += most_rows) {
      const int64_t rows = std::min(most_rows, logits.size(0) - first);
      const auto block = [&](const at::Tensor& x) { return x.narrow(0, first, rows); };
      at::Tensor log_probs = log_probs_buffer.narrow(0, 0, rows);
      at::_log_softmax_out(log_probs, block(logits), kClassDim, /*half_to_float=*/false);
      const at::Tensor grad = grad_buffer.narrow(0, 0, rows);
      grad.scatter_(kClassDim, block(classes), block(grads[kPicked]));
      if (grads[kSums].defined()) grad.add_(times_class_weights(block(grads[kSums]), weight));
      at::Tensor result_block = block(result);
      at::_log_softmax_backward_data_out(result_block, grad, log_probs, kClassDim, logits.scalar_type());
      if (grads[kSums].defined()) {
        grad.zero_();
      } else {
        grad.scatter_(kClassDim, block(classes), 0);
      }
    }
    return result;
  }

  // The graph of a second derivative holds the log-probabilities, so from then on they take the place of the logits.
  at::Tensor log_probabilities() {
    at::Tensor log_probs =
        derived_.defined() ? derived_ : at::_log_softmax(saved(kLogits).detach(), kClassDim, /*half_to_float=*/false);
    if (!at::GradMode::is_enabled()) return log_probs;
    derived_ = log_probs;
    release(kLogits);
    return torch::autograd::make_variable(log_probs, {getptr(), kLogProbs});
  }

  at::Tensor backward_at_once(const variable_list& grads) {
    const at::Tensor log_probs = log_probabilities();
    at::Tensor grad = grads[kLogProbs];
    const auto add = [&](const at::Tensor& term) { grad = grad.defined() ? grad + term : term; };
    if (grads[kSums].defined()) add(times_class_weights(grads[kSums].expand(log_probs.sizes()), saved(kWeight)));
    if (grads[kPicked].defined()) {
      add(at::zeros({}, log_probs.options())
              .expand(log_probs.sizes())
              .scatter(kClassDim, saved(kClasses), grads[kPicked]));
    }
    return at::_log_softmax_backward_data(grad, log_probs, kClassDim, log_probs.scalar_type());
  }

  const int64_t block_bytes_;
};

std::tuple<at::Tensor, at::Tensor> cross_entropy_autograd(const at::Tensor& logits, const at::Tensor& classes,
                                                          const std::optional<at::Tensor>& weight, bool with_sums) {
  const bool has_rows = logits.dim() > 0 && logits.numel() > 0;  // or the kernel refuses them
  const int64_t block_bytes = has_rows ? bytes_of(logits) / logits.size(0) * rows_per_block(logits) : 0;
  const auto node = make_backward<CrossEntropyBackward>({logits}, block_bytes);
  if (node) {
    for (const at::Tensor& tensor : {logits, classes, weight.value_or(at::Tensor())}) node->save(tensor);
  }
  const auto [picked, sums] = cross_entropy_kernel(logits, classes, weight, with_sums);
  set_backward(picked, node);
  set_backward(with_sums ? sums : at::Tensor(), node);
  if (node) node->add_input_metadata(logits);
  return {picked, sums};
}

// The arguments of aten::cross_entropy_loss.
struct LossCall {
  explicit LossCall(c10::ArrayRef<c10::IValue> arguments)
      : logits(arguments[0].toTensor()),
        target(arguments[1].toTensor()),
        weight(tensor_or_undefined(arguments[2])),
        reduction(arguments[3].toInt()),
        ignore_index(arguments[4].toInt()),
        smoothing(arguments[5].toDouble()) {}

  at::Tensor logits;
  at::Tensor target;
  at::Tensor weight;
  int64_t reduction;
  int64_t ignore_index;
  double smoothing;
};

bool has_class_indices(const LossCall& call) {
  at::DimVector sizes(call.logits.sizes());
  sizes.erase(sizes.begin() + kClassDim);
  const at::Tensor& target = call.target;
  if (target.scalar_type() != at::kLong || target.device() != call.logits.device() || target.layout() != at::kStrided)
    return false;
  if (target.is_nested() || at::isTensorSubclassLike(target) || !target.sizes().equals(sizes)) return false;
  if (!target.is_cpu()) return true;  // the host would have to wait, and `gather` checks them on the device

  const KernelGuard guard;
  const at::Tensor dense = target.contiguous();
  const int64_t* indices = dense.const_data_ptr<int64_t>();
  const int64_t classes = call.logits.size(kClassDim);
  return std::all_of(indices, indices + dense.numel(),
                     [&](int64_t index) { return (index >= 0 && index < classes) || index == call.ignore_index; });
}

bool has_plain_class_weights(const LossCall& call) {
#ifdef __x86_64__
  const at::Tensor& weight = call.weight;
  if (weight.element_size() < 4) return false;  // a backward under autocast would multiply by it in float32
  return is_ordinary(weight) && weight.is_cpu() && !weight.requires_grad() && weight.dim() == 1 &&
         weight.size(0) == call.logits.size(kClassDim) && weight.scalar_type() == call.logits.scalar_type();
#else
  (void)call;
  return false;  // PyTorch's kernel may fuse the product with the sum, which rounds differently
#endif
}

// An accelerator's sums over the classes depend on the number of rows, it fuses a class weight's product with the sum,
// and its autocast may take the log-softmax in another type.
bool suits_accelerator(const LossCall& call) {
  const at::Tensor& logits = call.logits;
  const bool may_be_cast = logits.element_size() < 4 && at::autocast::is_autocast_enabled(logits.device().type());
  return logits.dim() == 2 && logits.is_contiguous() && call.smoothing == 0 && !call.weight.defined() && !may_be_cast &&
         has_usual_kernels(logits.device());
}

// What we decline, PyTorch computes or refuses in its own words.
bool can_take_by_blocks(const LossCall& call) {
  const at::Tensor& logits = call.logits;
  if (!is_ordinary_and_trained(logits) || logits.dim() < 2 || logits.numel() == 0) return false;
  if (!logits.is_cpu() && !suits_accelerator(call)) return false;
  if (call.reduction < 0 || call.reduction >= at::Reduction::END) return false;
  if (!(call.smoothing >= 0 && call.smoothing <= 1)) return false;
  return (!call.weight.defined() || has_plain_class_weights(call)) && has_class_indices(call);
}

at::Tensor loss_by_blocks(const LossCall& call) {
  static const auto cross_entropy = operator_named("slimgrad::cross_entropy");
  const bool weighted = call.weight.defined();
  const bool smoothed = call.smoothing > 0;
  const bool mean = call.reduction == at::Reduction::Mean;
  const at::Tensor ignored = call.target.eq(call.ignore_index);
  const at::Tensor classes = call.target.masked_fill(ignored, 0).unsqueeze(kClassDim);
  const auto results = call_operator(cross_entropy, call.logits, classes,
                                     weighted && smoothed ? c10::IValue(call.weight) : c10::IValue(), smoothed);

  // To nll_loss, the picked values are class 0 of a problem with one class, in which class 1 is ignored.
  const at::Tensor zero_or_ignored = ignored.to(at::kLong);
  const auto negated = [&](const at::Tensor& values, int64_t reduction) {
    return at::nll_loss_nd(values, zero_or_ignored, {}, reduction, /*ignore_index=*/1);
  };
  const at::Tensor& picked = results[0].toTensor();
  at::Tensor weights;
  at::Tensor loss;
  if (weighted) {
    weights = call.weight.take(classes).masked_fill(ignored.unsqueeze(kClassDim), 1);
    loss = negated(picked * weights, mean ? int64_t{at::Reduction::Sum} : call.reduction);
    if (mean) loss = loss / negated(-weights, at::Reduction::Sum);
  } else {
    loss = negated(picked, call.reduction);
  }
  if (!smoothed) return loss;

  at::Tensor spread = results[1].toTensor().squeeze(kClassDim).neg().masked_fill_(ignored, 0);
  if (call.reduction != at::Reduction::None) spread = spread.sum();
  if (mean) spread = spread / (weighted ? weights.squeeze(kClassDim).masked_select(~ignored) : ~ignored).sum();
  return loss * (1 - call.smoothing) + spread * (call.smoothing / static_cast<double>(call.logits.size(kClassDim)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  define_operator(library,
                  "cross_entropy(Tensor logits, Tensor classes, Tensor? weight, bool with_sums) -> "
                  "(Tensor picked, Tensor sums)",
                  cross_entropy_kernel, cross_entropy_autograd);
}

bool substitute_cross_entropy(torch::jit::Stack& stack) {
  const LossCall call(torch::jit::last(stack, 6));
  return can_take_by_blocks(call) && replace_arguments(stack, 6, loss_by_blocks(call));
}

bool substitute_large_cross_entropy(torch::jit::Stack& stack) {
  constexpr int64_t kLeastRows = 4;      // or a block is most of the whole
  constexpr int64_t kLeastClasses = 32;  // or the few values that we keep for each row outweigh it
  const at::Tensor& logits = torch::jit::peek(stack, 0, 6).toTensor();
  if (!is_ordinary(logits) || logits.dim() < 2) return false;
  const bool holds_little_else = logits.storage().nbytes() <= logits.nbytes() + logits.nbytes() / 4;
  return logits.size(0) >= kLeastRows * (logits.is_cpu() ? 1 : kAlignedRows) &&
         logits.size(kClassDim) >= kLeastClasses && holds_little_else && substitute_cross_entropy(stack);
}

}  // namespace slimgrad::detail
