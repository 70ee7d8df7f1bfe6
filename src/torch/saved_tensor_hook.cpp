// Note [Two kinds of hook]
// Autograd asks the default engine for a hook whenever it saves a tensor. Python's engine answers from PyTorch's stack,
// which holds Python objects, and LibTorch's has no answer. So we put an engine in front of whichever is there.
//  - A stacked hook nests with everyone else's, as a checkpoint's must. Under Python it goes on PyTorch's stack, and in
//    C++ on a stack of ours.
//  - A default hook fires only where no stacked one does. A scope sets one around each operator. It takes no Python
//    lock, and `torch.func`, which refuses to run under a stacked hook, doesn't know of it.
#include "torch/saved_tensor_hook.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <utility>
#include <vector>

namespace slimgrad::detail {
namespace {

using torch::autograd::Engine;

thread_local std::vector<std::shared_ptr<SavedTensorHook>> native_hooks;
thread_local SavedTensorHook* default_hook = nullptr;

std::atomic<SavedTensorHook* (*)()> default_hook_finder = nullptr;

SavedTensorHook* find_default_hook() {
  const auto find = default_hook_finder.load(std::memory_order_relaxed);
  return default_hook != nullptr || find == nullptr ? default_hook : find();
}

/// A stacked hook, whose tensors the default hook is told of.
class ObservedHooks final : public torch::autograd::SavedVariableHooks {
 public:
  ObservedHooks(std::unique_ptr<SavedVariableHooks> inner, SavedTensorHook& observer)
      : inner_(std::move(inner)), observer_(&observer) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    std::exchange(observer_, nullptr)->note_packed_by_other(tensor);
    inner_->call_pack_hook(tensor);
  }
  at::Tensor call_unpack_hook() override { return inner_->call_unpack_hook(); }
  [[nodiscard]] std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    return inner_->retrieve_unpack_hook_data();
  }

 private:
  std::unique_ptr<SavedVariableHooks> inner_;
  SavedTensorHook* observer_;
};

class NativeHookStack final : public HookStack {
 public:
  void push(std::shared_ptr<SavedTensorHook> hook) override { native_hooks.push_back(std::move(hook)); }
  void pop() override { native_hooks.pop_back(); }
  std::unique_ptr<AutogradHooks> adapt(SavedTensorHook& hook) override { return std::make_unique<AutogradHooks>(hook); }
};

HookStack* installed_hook_stack = nullptr;

HookStack& hook_stack();

// The parameters of `execute` are deduced, since they differ between PyTorch's versions.
template <typename Execute = decltype(&Engine::execute)>
class HookingEngine;

template <typename... Parameters>
class HookingEngine<torch::autograd::variable_list (Engine::*)(Parameters...)> final : public Engine {
 public:
  static Engine& instance() {
    static auto* const engine = new HookingEngine;  // never destroyed: graphs may outlive static objects
    return *engine;
  }

  torch::autograd::variable_list execute(Parameters... arguments) override { return inner_.execute(arguments...); }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return inner_.make_anomaly_metadata();
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    if (!saved_tensor_hooks_allowed()) return nullptr;
    auto stacked =
        native_hooks.empty() ? inner_.get_default_saved_variable_hooks() : hook_stack().adapt(*native_hooks.back());
    SavedTensorHook* const fallback = find_default_hook();
    if (fallback == nullptr) return stacked;
    if (stacked) return std::make_unique<ObservedHooks>(std::move(stacked), *fallback);
    return hook_stack().adapt(*fallback);
  }

  static inline Engine* original = nullptr;

 private:
  Engine& inner_ = *original;
};

HookStack& hook_stack() {
  static HookStack& stack = []() -> HookStack& {
    Engine& original = Engine::get_default_engine();
    TORCH_CHECK(installed_hook_stack != nullptr || &original == &Engine::get_base_engine(),
                "slimgrad: this process has an autograd engine of its own. Under Python, `import slimgrad` before "
                "calling the C++ library.");
    HookingEngine<>::original = &original;
    // Distributed autograd, for one, uses more of an engine than can be passed on, so ours answers only when needed.
    torch::autograd::set_default_engine_stub([]() -> Engine& {
      return native_hooks.empty() && find_default_hook() == nullptr ? *HookingEngine<>::original
                                                                    : HookingEngine<>::instance();
    });
    return installed_hook_stack != nullptr ? *installed_hook_stack : *new NativeHookStack;
  }();
  return stack;
}

}  // namespace

SavedTensorHookGuard::SavedTensorHookGuard(std::shared_ptr<SavedTensorHook> hook) {
  hook_stack().push(std::move(hook));
}

SavedTensorHookGuard::~SavedTensorHookGuard() {
  hook_stack().pop();
}

DefaultHookGuard::DefaultHookGuard(SavedTensorHook* hook) : outer_(std::exchange(default_hook, hook)) {
  hook_stack();
}

DefaultHookGuard::~DefaultHookGuard() {
  default_hook = outer_;
}

void set_default_hook_finder(SavedTensorHook* (*find)()) {
  hook_stack();
  default_hook_finder = find;
}

struct NoHooksGuard::Suspended {
  at::impl::SavedTensorDefaultHooksTLS pythons = at::SavedTensorDefaultHooks::get_tls_state();
  std::vector<std::shared_ptr<SavedTensorHook>> ours = std::exchange(native_hooks, {});
  DefaultHookGuard no_fallback{nullptr};
};

NoHooksGuard::NoHooksGuard() : suspended_(std::make_unique<Suspended>()) {
  at::SavedTensorDefaultHooks::set_tls_state({});
}

NoHooksGuard::~NoHooksGuard() {
  at::SavedTensorDefaultHooks::set_tls_state(suspended_->pythons);
  native_hooks = std::move(suspended_->ours);
}

void pack_after_saving(AutogradSavedVariable& variable, SavedTensorHook& hook) {
  variable.register_hooks(hook_stack().adapt(hook));
}

bool saved_tensor_hooks_allowed() {
  return at::SavedTensorDefaultHooks::is_enabled();
}

bool has_saved_tensor_hook() {
  return !native_hooks.empty() || !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

void set_hook_stack(HookStack& stack) {
  installed_hook_stack = &stack;
}

VersionCheck::VersionCheck(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      expected_(counter_.enabled() ? counter_.current_version() : 0),
      dtype_(tensor.scalar_type()) {
  if (!tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) sizes_ = tensor.sizes();
}

bool VersionCheck::passes() const {
  return !counter_.enabled() || counter_.current_version() == expected_;
}

void VersionCheck::enforce() const {
  TORCH_CHECK(
      passes(), "one of the variables needed for gradient computation has been modified by an inplace operation: [",
      dtype_, " ", at::IntArrayRef(sizes_), "] is at version ", counter_.current_version(), "; expected version ",
      expected_, " instead. Hint: torch.autograd.set_detect_anomaly(True) shows the operation that saved it.");
}

}  // namespace slimgrad::detail
