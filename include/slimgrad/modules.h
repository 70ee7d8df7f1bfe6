// Where a module lives, and a wrapper that brings its inputs there.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>
#include <optional>
#include <ostream>
#include <string_view>
#include <type_traits>
#include <utility>

#include "slimgrad/detail/map_tensors.h"

namespace slimgrad {
namespace detail {

/// A module holder or a pointer to a module.
template <typename T>
concept ModuleHandle = requires(const T& handle) {
  { *handle } -> std::convertible_to<const torch::nn::Module&>;
};

/// `device`, with the current index if it is an accelerator and has none. If this machine has no such device, throws
/// an error that begins with `call`.
at::Device existing_device(std::string_view call, at::Device device);

}  // namespace detail

/// The first device among the module's parameters, then its buffers; nothing if it has neither.
std::optional<at::Device> get_module_device(const torch::nn::Module& module);

std::optional<at::Device> get_module_device(const detail::ModuleHandle auto& module) {
  return get_module_device(*module);
}

/// The first floating-point type among the module's parameters, then its buffers; nothing if there is none.
std::optional<at::ScalarType> get_module_dtype(const torch::nn::Module& module);

std::optional<at::ScalarType> get_module_dtype(const detail::ModuleHandle auto& module) {
  return get_module_dtype(*module);
}

namespace detail {

template <typename Handle>
using ModuleOf = std::remove_reference_t<decltype(*std::declval<Handle&>())>;

template <typename Result, typename Class, typename Input>
void accept_unary_method(Result (Class::*)(Input))
  requires std::same_as<std::remove_cvref_t<Input>, at::Tensor>;

/// Gives `Wrapper` a `forward` that takes whatever the wrapped module's does.
template <typename Wrapper, typename Wrapped>
class ForwardOnDevice : public torch::nn::Cloneable<Wrapper> {
  friend Wrapper;
  ForwardOnDevice() = default;

 public:
  template <typename... Args>
  auto forward(Args&&... args) {
    auto& self = static_cast<Wrapper&>(*this);
    const auto to_device = [&](const at::Tensor& tensor) { return tensor.to(self.device); };
    return self.module->forward(map_tensors(std::forward<Args>(args), to_device)...);
  }
};

/// `torch::nn::Sequential` can't hold a module whose `forward` is a template, so the commonest signature is spelled
/// out.
template <typename Wrapper, typename Wrapped>
  requires requires { accept_unary_method(&Wrapped::forward); }
class ForwardOnDevice<Wrapper, Wrapped> : public torch::nn::Cloneable<Wrapper> {
  friend Wrapper;
  ForwardOnDevice() = default;

 public:
  auto forward(const at::Tensor& input) {
    auto& self = static_cast<Wrapper&>(*this);
    return self.module->forward(input.defined() ? input.to(self.device) : input);
  }
};

}  // namespace detail

/// Keeps a module on a device. `forward` moves the tensors among its arguments there, nested ones too, and passes the
/// rest on. `Handle` is the wrapped module's holder, or a `std::shared_ptr` to it.
template <typename Handle>
class AutoDeviceModuleImpl : public detail::ForwardOnDevice<AutoDeviceModuleImpl<Handle>, detail::ModuleOf<Handle>> {
 public:
  AutoDeviceModuleImpl(Handle wrapped, at::Device target) : module(std::move(wrapped)), device(target) {
    this->register_module("module", module);
    set_device(target);
  }

  /// Moves the module, and the inputs of later calls.
  void set_device(at::Device target) { AutoDeviceModuleImpl::to(target); }

  void to(at::Device target, bool non_blocking = false) override {
    target = detail::existing_device("slimgrad::AutoDeviceModule", target);
    torch::nn::Module::to(target, non_blocking);
    device = target;
  }

  void to(at::Device target, at::ScalarType dtype, bool non_blocking = false) override {
    target = detail::existing_device("slimgrad::AutoDeviceModule", target);
    torch::nn::Module::to(target, dtype, non_blocking);
    device = target;
  }

  void to(at::ScalarType dtype, bool non_blocking = false) override { torch::nn::Module::to(dtype, non_blocking); }

  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& target = std::nullopt) const override {
    auto copy = std::make_shared<AutoDeviceModuleImpl>(*this);
    copy->module =
        copy->replace_module("module", std::dynamic_pointer_cast<detail::ModuleOf<Handle>>(module->clone(target)));
    copy->set_device(target.value_or(device));
    return copy;
  }

  void reset() override {}

  void pretty_print(std::ostream& stream) const override { stream << "slimgrad::AutoDeviceModule(" << device << ')'; }

  Handle module;
  at::Device device;  ///< Change it with `set_device` or `to`.
};

/// The holder of an `AutoDeviceModuleImpl`: `AutoDeviceModule model(torch::nn::Linear(3, 4), torch::kCUDA)`.
template <typename Handle>
class AutoDeviceModule : public torch::nn::ModuleHolder<AutoDeviceModuleImpl<Handle>> {
 public:
  using torch::nn::ModuleHolder<AutoDeviceModuleImpl<Handle>>::ModuleHolder;
  using Impl = AutoDeviceModuleImpl<Handle>;

  // The inherited one can't work out the result of a `forward` that is a template.
  template <typename... Args>
  auto operator()(Args&&... args) {
    return this->get()->forward(std::forward<Args>(args)...);
  }
};

template <typename Handle>
AutoDeviceModule(Handle, at::Device) -> AutoDeviceModule<Handle>;

}  // namespace slimgrad
