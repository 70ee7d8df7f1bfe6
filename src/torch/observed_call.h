// The arguments of an operator that the dispatcher reports to an observer.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

namespace slimgrad::detail {

/// `RecordFunction::inputs()`, which we can't call: without NDEBUG it asserts on a flag that only a debug build of
/// PyTorch sets. Valid in the observer's start callback.
c10::ArrayRef<c10::IValue> arguments_of(const at::RecordFunction& call);

}  // namespace slimgrad::detail
