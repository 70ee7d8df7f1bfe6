// How to run an operator again.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <mutex>

#include "plan/trace.h"
#include "torch/kernel_state.h"
#include "torch/view.h"

namespace slimgrad::detail {

using Storages = c10::SmallVector<c10::Storage, 3>;
/// For an output of the operator itself, it gives null unless that is held.
using ValueLookup = c10::function_ref<c10::Storage(plan::ValueId)>;

/// Computes an operator's outputs from the values that it reads. It holds none of the program's tensors.
using Recipe = std::function<Storages(ValueLookup)>;

/// A tensor argument: a view of a value, of a private constant, or with neither, of scratch memory.
struct TensorArgument {
  View view;
  plan::ValueId value = plan::kNone;
  c10::Storage constant;
};

/// The recipe of a call through the dispatcher.
struct RecordedCall {
  struct Output {
    size_t position;  ///< Among the result's tensors, of which some may be no new value.
    View view;
    int64_t bytes;
  };

  RecordedCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, c10::Device device,
               std::shared_ptr<const KernelState> state);

  Storages operator()(ValueLookup lookup) const;

  c10::OperatorHandle op;
  torch::jit::Stack arguments;  ///< With a placeholder for each of `tensors`.
  c10::Device device;
  std::shared_ptr<const KernelState> state;
  c10::SmallVector<TensorArgument, 2> tensors;
  c10::SmallVector<Output, 1> outputs;
  /// For a batch norm: its second output, the mean, which the inverse deviation follows.
  plan::ValueId statistics = plan::kNone;
};

/// Makes a random operator draw from a private generator that starts where the real one stands, and moves the real one
/// on afterwards. It is locked meanwhile, so another thread can't come between noting the state and drawing.
class PrivateDraw {
 public:
  /// Replaces `argument`, which is a generator or None.
  PrivateDraw(c10::IValue& argument, c10::Device device);
  ~PrivateDraw();
  PrivateDraw(const PrivateDraw&) = delete;
  PrivateDraw& operator=(const PrivateDraw&) = delete;

  /// A generator in the state before the draw.
  [[nodiscard]] const at::Generator& start() const { return start_; }

 private:
  at::Generator real_;
  std::unique_lock<std::mutex> lock_;
  at::Generator start_;
  at::Generator private_;
};

}  // namespace slimgrad::detail
