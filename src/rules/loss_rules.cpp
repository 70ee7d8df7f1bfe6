// Losses.
#include "rules/saved_checks.h"
#include "rules/tables.h"

namespace slimgrad::detail {
namespace {

// The substitute saves copies of the target and the class weights, where PyTorch saves the tensors themselves.
void check_target_and_weights(Arguments arguments, const at::Tensor& result) {
  const at::Tensor& target = arguments[1].toTensor();
  const bool pytorch_copies_target = target.dim() != 1 && target.dim() != 3 && !target.is_contiguous();
  if (!pytorch_copies_target) check_contents_before_backward(target, "the target of cross_entropy", result);
  if (arguments[2].isTensor() && arguments[2].toTensor().defined()) {
    check_contents_before_backward(arguments[2].toTensor(), "the class weights of cross_entropy", result);
  }
}

}  // namespace

std::span<const OpRow> loss_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"cross_entropy_loss",
       {.substitute = substitute_large_cross_entropy,
        .explicit_substitute = substitute_cross_entropy,
        .substitute_overwrites_input = true,
        .check_as_original = check_target_and_weights}},
      // Backward wants the logits, and the rest is a number for each row.
      {"slimgrad::cross_entropy", {.repeats_on = kNone, .backward_overwrites_input = true}},
      {"nll_loss_forward nll_loss2d_forward", {.need = shape_of_input}},
      // Past the lengths of a sample, the table that it returns for backward is uninitialised.
      {"_ctc_loss", {.undefined_results = 0b10}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
