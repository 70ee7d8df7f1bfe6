// How much an operator's own kernel is about to allocate on an accelerator, apart from the operators that it calls.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

namespace slimgrad::detail {

/// The same for calls that differ only in the contents of their tensors, and in floating-point arguments.
size_t hash_of_call(const void* op, c10::ArrayRef<c10::IValue> arguments);

/// What the last such call took, on any thread.
std::optional<int64_t> remembered_allocation(size_t call);
void remember_allocation(size_t call, int64_t bytes);

/// For a call that hasn't been seen: its results, by their shapes, and a generous share for its workspace.
int64_t estimate_allocation(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                            c10::DeviceType device);

}  // namespace slimgrad::detail
