// Shows a scope the calls of Python's custom autograd functions.
#include "scope/custom_function.h"

#include <c10/core/SafePyObject.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "scope/dispatcher.h"
#include "torch/graph.h"
#include "torch/interpreter.h"

namespace slimgrad::python {
namespace {

using detail::CustomFunctionCall;

// Never destroyed: the interpreter may be gone by then.
py::handle pytorchs_apply;  // an unbound class method
py::handle function_facts;  // the module _custom_functions

py::object apply_as_pytorch(py::handle function, const py::tuple& arguments, const py::dict& keywords) {
  return pytorchs_apply.attr("__get__")(py::none(), function)(*arguments, **keywords);
}

std::vector<at::Tensor> tensors_among(const py::handle objects) {
  std::vector<at::Tensor> tensors;
  for (const py::handle object : objects) {
    if (THPVariable_Check(object.ptr())) tensors.push_back(THPVariable_Unpack(object.ptr()));
  }
  return tensors;
}

/// What a call has returned and saved.
struct FunctionResults {
  FunctionResults(py::handle function, const py::object& returned)
      : outputs(tensors_among(py::isinstance<py::tuple>(returned) ? returned : py::make_tuple(returned))) {
    const auto has_node = [](const at::Tensor& output) { return output.requires_grad() && !output.is_leaf(); };
    const auto differentiable = std::ranges::find_if(outputs, has_node);
    // Under someone's hooks, reading a saved tensor would run their code.
    if (differentiable == outputs.end() || detail::has_saved_tensor_hook()) return;
    context = py::cast(*differentiable).attr("grad_fn");
    if (!py::isinstance(context, function.attr("_backward_cls"))) return;
    for (auto& variable : reinterpret_cast<THPFunction*>(context.ptr())->saved_variables) {
      if (variable.has_hooks()) continue;
      const at::Tensor tensor = variable.unpack(differentiable->grad_fn());
      if (!tensor.defined()) continue;
      const bool is_needed_itself =
          (tensor.requires_grad() && tensor.is_leaf()) || detail::Interpreter::installed()->has_own_object(tensor);
      saved.push_back({tensor, is_needed_itself ? nullptr : &variable});
    }
  }

  std::vector<at::Tensor> outputs;
  std::vector<CustomFunctionCall::Saved> saved;
  py::object context;
};

/// Calls the function again, with other tensors among the same arguments. It holds none of the program's tensors.
CustomFunctionCall::Rerun make_rerun(py::handle function, const py::tuple& arguments) {
  const py::gil_scoped_acquire gil;
  const Uncompiled uncompiled;
  if (!function_facts.attr("may_run_twice")(function, arguments).cast<bool>()) return nullptr;
  std::vector<std::pair<size_t, bool>> tensor_slots;  // with whether each needs a gradient
  py::list skeleton(arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!THPVariable_Check(arguments[i].ptr())) continue;
    tensor_slots.emplace_back(i, THPVariable_Unpack(arguments[i].ptr()).requires_grad());
    skeleton[i] = py::none();
  }
  const auto held =
      std::make_shared<c10::SafePyObject>(py::make_tuple(function, skeleton).release().ptr(), getPyInterpreter());
  return [held, tensor_slots](std::vector<at::Tensor> tensors) {
    const py::gil_scoped_acquire gil;
    const Uncompiled uncompiled;
    const auto call = py::reinterpret_borrow<py::tuple>(held->ptr(getPyInterpreter()));
    py::list arguments = call[1].attr("copy")();
    for (size_t i = 0; i < tensors.size(); ++i) {
      arguments[tensor_slots[i].first] = tensors[i].requires_grad_(tensor_slots[i].second);
    }
    FunctionResults results(call[0], apply_as_pytorch(call[0], py::tuple(arguments), {}));
    for (const auto& saved : results.saved) results.outputs.push_back(saved.tensor);
    return results.outputs;
  };
}

py::object apply_in_scope(py::handle function, const py::tuple& arguments, const py::dict& keywords) {
  const bool is_compiled = py::hasattr(function, "_lazy_backward_info") || py::hasattr(function, "_aot_id");
  std::string name = reinterpret_cast<PyTypeObject*>(function.ptr())->tp_name;
  if (is_compiled) name = "compiled graph " + py::str(py::getattr(function, "_aot_id", py::none())).cast<std::string>();
  const std::vector<at::Tensor> inputs = tensors_among(arguments);
  std::vector<at::Tensor> only_read;
  if (is_compiled) only_read = tensors_among(function_facts.attr("only_read_by_graph")(function, arguments));
  std::unique_ptr<CustomFunctionCall> call;
  {
    const py::gil_scoped_release released;
    call = CustomFunctionCall::begin(name, inputs, is_compiled, only_read);
  }
  py::object returned = apply_as_pytorch(function, arguments, keywords);
  if (!call) return returned;
  const FunctionResults results(function, returned);
  {
    const py::gil_scoped_release released;
    call->finish(results.outputs, results.saved,
                 [&] { return keywords.empty() ? make_rerun(function, arguments) : nullptr; });
  }
  return returned;
}

// Every custom function of the process comes through here, so it uses the C API.
PyObject* apply_function(PyObject* function, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  if (!detail::ScopeDispatcher::current()) {
    const auto bound = py::reinterpret_steal<py::object>(
        Py_TYPE(pytorchs_apply.ptr())->tp_descr_get(pytorchs_apply.ptr(), nullptr, function));
    return bound ? PyObject_Call(bound.ptr(), arguments, keywords) : nullptr;
  }
  return apply_in_scope(function, py::reinterpret_borrow<py::tuple>(arguments),
                        keywords != nullptr ? py::reinterpret_borrow<py::dict>(keywords) : py::dict())
      .release()
      .ptr();
  END_HANDLE_TH_ERRORS
}

// NOLINTNEXTLINE(bugprone-casting-through-void): the cast that CPython asks for
PyMethodDef apply_method{"apply", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(apply_function)),
                         METH_VARARGS | METH_KEYWORDS | METH_CLASS, nullptr};

}  // namespace

void bind_custom_functions(py::module_& parent) {
  py::module_ module = parent.def_submodule("custom_functions");
  module.def("make_apply", [](py::object original, py::object facts) {
    pytorchs_apply = original.release();
    function_facts = facts.release();
    return py::reinterpret_steal<py::object>(PyDescr_NewClassMethod(&THPFunctionType, &apply_method));
  });
  module.def("before_backward_of", [](const at::Tensor& tensor, py::object callback) {
    const auto held = std::make_shared<c10::SafePyObject>(callback.release().ptr(), getPyInterpreter());
    detail::before_node(*tensor.grad_fn(), [held] {
      const py::gil_scoped_acquire gil;
      py::handle(held->ptr(getPyInterpreter()))();
    });
  });
  module.def("offer_checkpoint_input", [](const at::Tensor& tensor, detail::AutogradSavedVariable& variable) {
    if (!detail::ScopeDispatcher::current()) return;
    const py::gil_scoped_release released;
    detail::offer_checkpoint_input(tensor, variable);
  });
}

}  // namespace slimgrad::python
