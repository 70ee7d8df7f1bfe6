// Custom autograd functions in a scope, and so compiled graphs too, each of which is one.
//
// The operators inside such a function are recorded like any others. The function itself then becomes one more
// operator, which owns what the function saved. Its outputs are the tensors that the recorded operators don't account
// for, because a kernel wrote them by pointer, and those are recomputed by running the function again, where that is
// safe. See Note [Code that we can't see].
#pragma once

#include "scope/call_monitor.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

/// One call of a custom function, on one thread. The caller must not hold Python's lock.
class CustomFunctionCall {
 public:
  struct Saved {
    at::Tensor tensor;
    /// Null for a tensor that must come back as the very object, which one that a hook has packed doesn't.
    AutogradSavedVariable* variable;
  };

  /// Takes the function's tensor arguments, and returns its outputs and then what it saves.
  using Rerun = std::function<std::vector<at::Tensor>(std::vector<at::Tensor>)>;

  /// Null if no step would record the call. `name` tells functions apart. `only_read` are those of the inputs that
  /// are known not to be written.
  static std::unique_ptr<CustomFunctionCall> begin(const std::string& name, at::TensorList inputs, bool is_compiled,
                                                   at::TensorList only_read);

  CustomFunctionCall(std::shared_ptr<Step> step, const OpRule& rule, Arguments inputs, bool is_compiled,
                     at::TensorList only_read);

  /// `make_rerun` is called only if there is a use for its result, which is null if the function's code forbids a
  /// second run.
  void finish(at::TensorList outputs, c10::ArrayRef<Saved> saved, c10::function_ref<Rerun()> make_rerun);

 private:
  [[nodiscard]] bool needs_rerun(Arguments results, const OpaqueCall& opaque) const;
  bool read_old_contents_of_written_inputs(std::vector<size_t>& positions);

  std::shared_ptr<Step> step_;
  Step::CallSite site_;
  Call call_;
  MonitoredCall monitored_;
};

/// A checkpoint has saved one of its inputs in `variable`. A step that is recording takes it over.
void offer_checkpoint_input(const at::Tensor& tensor, AutogradSavedVariable& variable);

/// In a program without Python, makes steps take over what `torch::autograd::Function`s save.
void follow_cpp_functions();

}  // namespace slimgrad::detail
