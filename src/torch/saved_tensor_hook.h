// Saved-tensor hooks, the same with and without Python.
//
// Note [Hooks turn off the version check]
// PyTorch doesn't check for in-place changes to a tensor that a hook has packed, so every SavedTensor must.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <memory>

namespace slimgrad::detail {

/// What a hook made of a tensor. The autograd node owns it, and may unpack or release it on any thread.
class SavedTensor {
 public:
  virtual ~SavedTensor() = default;
  virtual at::Tensor unpack() = 0;
};

class SavedTensorHook {
 public:
  virtual ~SavedTensorHook() = default;

  /// `tensor` may be an output of the node that saves it: holding it, not its `tensor_data()`, would make a cycle.
  virtual std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) = 0;

  /// For a default hook: a stacked one is packing `tensor` in its place.
  virtual void note_packed_by_other(const at::Tensor& /*tensor*/) {}
};

/// While it lives, `hook` packs what autograd saves on this thread. Only the innermost hook fires.
class SavedTensorHookGuard {
 public:
  explicit SavedTensorHookGuard(std::shared_ptr<SavedTensorHook> hook);
  ~SavedTensorHookGuard();
  SavedTensorHookGuard(const SavedTensorHookGuard&) = delete;
  SavedTensorHookGuard& operator=(const SavedTensorHookGuard&) = delete;
};

/// While it lives, `hook` packs what autograd saves on this thread wherever no other hook does. With null, nothing
/// does. See Note [Two kinds of hook].
class DefaultHookGuard {
 public:
  explicit DefaultHookGuard(SavedTensorHook* hook);
  ~DefaultHookGuard();
  DefaultHookGuard(const DefaultHookGuard&) = delete;
  DefaultHookGuard& operator=(const DefaultHookGuard&) = delete;

 private:
  SavedTensorHook* outer_;
};

/// `find` is asked for a default hook whenever a thread has none, and may return null.
void set_default_hook_finder(SavedTensorHook* (*find)());

/// While it lives, this thread has no hooks of any kind.
class NoHooksGuard {
 public:
  NoHooksGuard();
  ~NoHooksGuard();
  NoHooksGuard(const NoHooksGuard&) = delete;
  NoHooksGuard& operator=(const NoHooksGuard&) = delete;

 private:
  struct Suspended;
  std::unique_ptr<Suspended> suspended_;
};

using AutogradSavedVariable = torch::autograd::SavedVariable;

/// Has `hook` pack a tensor that autograd has saved without one.
void pack_after_saving(AutogradSavedVariable& variable, SavedTensorHook& hook);

/// False under `torch.func` transforms, which forbid hooks.
bool saved_tensor_hooks_allowed();

/// Whether this thread has a stacked hook, ours or someone else's.
bool has_saved_tensor_hook();

/// One of our hooks and what it makes of one tensor, in the form that autograd takes. Autograd packs at once.
class AutogradHooks : public torch::autograd::SavedVariableHooks {
 public:
  explicit AutogradHooks(SavedTensorHook& hook) : hook_(&hook) {}
  void call_pack_hook(const at::Tensor& tensor) override { saved_ = std::exchange(hook_, nullptr)->pack(tensor); }
  at::Tensor call_unpack_hook() override { return saved_->unpack(); }

 protected:
  std::shared_ptr<SavedTensor> saved_;

 private:
  SavedTensorHook* hook_;
};

/// Where hooks wait for autograd to find them. Python has a stack of its own, which the bindings install.
class HookStack {
 public:
  virtual ~HookStack() = default;
  virtual void push(std::shared_ptr<SavedTensorHook> hook) = 0;
  virtual void pop() = 0;
  virtual std::unique_ptr<AutogradHooks> adapt(SavedTensorHook& hook) = 0;
};

/// Must be called before the first hook is pushed. `stack` lives as long as the process.
void set_hook_stack(HookStack& stack);

/// The check that PyTorch makes on a saved tensor. It holds the tensor's version counter, not its memory.
class VersionCheck {
 public:
  explicit VersionCheck(const at::Tensor& tensor);

  [[nodiscard]] bool passes() const;

  /// Throws PyTorch's error if the tensor has been changed in place.
  void enforce() const;

  /// Makes `copy`, which stands in for the tensor, count writes together with it.
  void share_counter_with(const at::Tensor& copy) const { copy.unsafeGetTensorImpl()->set_version_counter(counter_); }

 private:
  c10::VariableVersion counter_;
  uint32_t expected_;
  at::ScalarType dtype_;
  at::DimVector sizes_;
};

}  // namespace slimgrad::detail
