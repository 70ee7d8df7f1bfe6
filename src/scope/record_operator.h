// Running one operator so that a step can record it.
#pragma once

#include "scope/step.h"
#include "torch/intercept.h"

namespace slimgrad::detail {

/// For an operator that doesn't decompose, on plain tensors of the step's device.
void record_operator(const std::shared_ptr<Step>& step, const OperatorCall& call, const OpRule& rule);

}  // namespace slimgrad::detail
