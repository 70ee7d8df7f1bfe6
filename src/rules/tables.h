// The rows from which rules are made, a table for each family of operators.
//
// A row may say that an operator repeats only if tests/python/rules/test_operator_sweep.py sees it replayed: that test
// fails for any such name that it didn't. tests/accelerator/test_cuda_operators.py does the same for CUDA's own.
#pragma once

#include <span>

#include "rules/op_rule.h"

namespace slimgrad::detail {

struct OpRow {
  std::string_view names;  ///< With spaces between them. They are in aten:: unless they say otherwise.
  OpFacts facts;
};

std::span<const OpRow> pointwise_rows();
std::span<const OpRow> factory_rows();
std::span<const OpRow> norm_rows();
std::span<const OpRow> product_rows();
std::span<const OpRow> convolution_rows();
std::span<const OpRow> indexing_rows();
std::span<const OpRow> random_rows();
std::span<const OpRow> loss_rows();
std::span<const OpRow> cuda_rows();

/// It takes the operator's whole name.
Tiles tiles_of(std::string_view name);

// What rows of several families share.

/// For a backward that reads only the shape of the operator's first argument.
Need shape_of_input(Arguments arguments, const at::Tensor& saved);

/// For batch norms that take the input, the weight, the bias, two running statistics and `training`, in that order.
Need need_of_batch_norm(Arguments arguments, const at::Tensor& saved);

bool is_that_tensor(const c10::IValue& argument, const at::Tensor& saved);
bool is_differentiated(const c10::IValue& argument);

template <auto kSubstitute, auto... kOptions>
bool with_options(torch::jit::Stack& stack) {
  return kSubstitute(stack, kOptions...);
}

}  // namespace slimgrad::detail
