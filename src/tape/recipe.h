// How to run an operator again.
#pragma once

#include <functional>
#include <memory_resource>

#include "tape/call.h"
#include "torch/kernel_state.h"
#include "torch/threads.h"
#include "torch/view.h"

namespace slimgrad::detail {

using Storages = c10::SmallVector<c10::Storage, 3>;
/// Gives the memory of a value. For an output of the operator itself, it gives null unless that is in memory, or unless
/// an in-place operator is to write there and leave its input as it is.
using ValueLookup = c10::function_ref<c10::Storage(plan::ValueId)>;

/// Computes an operator's outputs from the values that it reads. It holds none of the program's tensors.
using Recipe = std::function<Storages(ValueLookup)>;

/// A tensor argument of a replay.
struct TensorArgument {
  View view;
  /// What it is a view of: a value, or a private copy of a small tensor. With neither, the operator doesn't read it.
  plan::ValueId value = plan::kNone;
  c10::Storage constant;
  /// The operator writes it, so a replay gives it memory to scribble on.
  bool is_scratch = false;
};

/// Forward's settings, which consecutive recipes share for as long as they don't change.
struct ReplayContext {
  KernelState state;
  ConcurrencyProbe concurrency;
};

/// The recipe of a call of an operator or a custom function.
struct RecordedCall {
  struct Output {
    size_t position;  ///< Among the result's tensors, of which some may be no new value.
    View view;
    int64_t bytes;
  };

  RecordedCall(const Call& call, c10::Device device, std::shared_ptr<const ReplayContext> context,
               std::pmr::memory_resource& arena);

  Storages operator()(ValueLookup lookup) const;

  c10::SmallVector<TensorArgument, 2> tensors;
  c10::SmallVector<Output, 1> outputs;
  plan::ValueId first_output = plan::kNone;

 private:
  [[nodiscard]] torch::jit::Stack arguments_from(ValueLookup lookup) const;
  bool try_shortcut(torch::jit::Stack& stack, ValueLookup lookup) const;

  const OpRule* rule_;
  std::optional<c10::OperatorHandle> op_;
  std::function<void(torch::jit::Stack&)> opaque_code_;  // in the place of `op_`
  std::pmr::vector<c10::IValue> arguments_;              // with a placeholder for each of `tensors`
  c10::Device device_;
  std::shared_ptr<const ReplayContext> context_;
};

}  // namespace slimgrad::detail
