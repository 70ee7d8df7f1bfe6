#include "torch/saved_tensor_hook.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

#include <mutex>
#include <utility>
#include <vector>

namespace slimgrad::detail {
namespace {

thread_local std::vector<std::shared_ptr<SavedTensorHook>> native_hooks;

class NativeHooks final : public torch::autograd::SavedVariableHooks {
 public:
  explicit NativeHooks(std::shared_ptr<SavedTensorHook> hook) : hook_(std::move(hook)) {}
  void call_pack_hook(const at::Tensor& tensor) override { saved_ = std::exchange(hook_, nullptr)->pack(tensor); }
  at::Tensor call_unpack_hook() override { return saved_->unpack(); }

 private:
  std::shared_ptr<SavedTensorHook> hook_;
  std::shared_ptr<SavedTensor> saved_;
};

// PyTorch starts the device threads once a process, for whichever engine runs first. The parameters of `execute` are
// deduced, since they differ between its versions.
template <typename Execute = decltype(&torch::autograd::Engine::execute)>
class SecondEngine;

template <typename... Parameters>
class SecondEngine<torch::autograd::variable_list (torch::autograd::Engine::*)(Parameters...)>
    : public torch::autograd::Engine {
 public:
  torch::autograd::variable_list execute(Parameters... arguments) override {
    std::call_once(threads_started_, [this] {
      initialize_device_threads_pool();
      if (!thread_pool_shared_) start_device_threads();
    });
    return Engine::execute(arguments...);
  }

 private:
  std::once_flag threads_started_;
};

// PyTorch's own stack holds Python objects. Without Python, the engine is the only place that autograd asks.
class HookingEngine final : public SecondEngine<>, public HookStack {
 public:
  static HookingEngine& instance() {
    static auto* const engine = new HookingEngine;  // never destroyed: graphs may outlive static objects
    return *engine;
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return native_hooks.empty() ? nullptr : std::make_unique<NativeHooks>(native_hooks.back());
  }

  void push(std::shared_ptr<SavedTensorHook> hook) override { native_hooks.push_back(std::move(hook)); }
  void pop() override { native_hooks.pop_back(); }
};

HookStack* installed_hook_stack = nullptr;

HookStack& install_hooking_engine() {
  using torch::autograd::Engine;
  TORCH_CHECK(&Engine::get_default_engine() == &Engine::get_base_engine(),
              "slimgrad: this process has an autograd engine of its own. Under Python, `import slimgrad` before "
              "calling the C++ library.");
  torch::autograd::set_default_engine_stub([]() -> Engine& { return HookingEngine::instance(); });
  return HookingEngine::instance();
}

HookStack& hook_stack() {
  if (installed_hook_stack != nullptr) return *installed_hook_stack;
  static HookStack& native = install_hooking_engine();
  return native;
}

}  // namespace

SavedTensorHookGuard::SavedTensorHookGuard(std::shared_ptr<SavedTensorHook> hook) {
  hook_stack().push(std::move(hook));
}

SavedTensorHookGuard::~SavedTensorHookGuard() {
  hook_stack().pop();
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
