// Functions and modules from one tensor to another, behind one type.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/container/any.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace slimgrad {

/// A callable or a module that takes one tensor and returns one. Copies share it.
class LayerFunction {
 public:
  template <typename F>
    requires(!std::same_as<F, LayerFunction> && !torch::detail::is_module_holder<F>::value &&
             std::is_invocable_r_v<at::Tensor, F&, const at::Tensor&>)
  LayerFunction(F function)
      : call_([shared = std::make_shared<F>(std::move(function))](const at::Tensor& x) { return (*shared)(x); }) {}

  template <std::derived_from<torch::nn::Module> M>
  LayerFunction(const std::shared_ptr<M>& module)
      : module_(module),
        call_([module](const at::Tensor& x) { return module->forward(x); }),
        clone_([module](const std::optional<at::Device>& device) {
          return std::dynamic_pointer_cast<M>(module->clone(device));
        }) {}

  template <typename M>
  LayerFunction(const torch::nn::ModuleHolder<M>& module) : LayerFunction(module.ptr()) {}

  LayerFunction(torch::nn::AnyModule module);

  at::Tensor operator()(const at::Tensor& input) const { return call_(input); }

  /// Null for a callable.
  [[nodiscard]] const std::shared_ptr<torch::nn::Module>& module() const { return module_; }

  /// A deep copy of a module. A callable is shared.
  [[nodiscard]] LayerFunction clone(const std::optional<at::Device>& device) const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
  std::function<at::Tensor(const at::Tensor&)> call_;
  std::function<LayerFunction(const std::optional<at::Device>&)> clone_;
};

/// A chain of layers: a braced list, a vector of callables or of modules, or a `torch::nn::Sequential`.
class LayerList : public std::vector<LayerFunction> {
 public:
  LayerList() = default;
  LayerList(std::initializer_list<LayerFunction> layers) : vector(layers) {}
  LayerList(const torch::nn::Sequential& layers) : vector(layers->begin(), layers->end()) {}

  template <typename Layer>
  LayerList(const std::vector<Layer>& layers) : vector(layers.begin(), layers.end()) {}
};

}  // namespace slimgrad
