#include "saved_parameters.h"

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "checkpoint/region.h"
#include "torch/graph.h"

namespace slimgrad::python {

void keep_saved_parameters(const std::vector<at::Tensor>& outputs, const detail::GraphMark& mark) {
  std::vector<detail::GraphEdge> roots;
  roots.reserve(outputs.size());
  for (const at::Tensor& output : outputs) {
    if (detail::GraphNode* const node = detail::node_of(output)) roots.emplace_back(node->getptr(), 0);
  }
  const auto is_new = [&](const detail::GraphNode& node) { return mark.is_new(node); };
  for (detail::GraphNode* node : detail::nodes_behind(roots, is_new)) {
    // PyTorch doesn't export the type of a Python function's node, so `dynamic_cast` can't test for it.
    if (!std::string_view(typeid(*node).name()).ends_with("PyNodeE")) continue;
    const auto context = py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node->getptr()));
    for (detail::AutogradSavedVariable& variable : reinterpret_cast<THPFunction*>(context.ptr())->saved_variables) {
      const detail::SavedTensor* const saved = saved_tensor_in(variable);
      const at::Tensor parameter = saved != nullptr ? detail::parameter_behind(*saved) : at::Tensor();
      if (!parameter.defined() || py::len(py::cast(parameter).attr("__dict__")) == 0) continue;
      const detail::NoHooksGuard no_hooks;
      variable = detail::AutogradSavedVariable(parameter, /*is_output=*/false);
    }
  }
}

}  // namespace slimgrad::python
