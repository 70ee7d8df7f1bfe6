// Answers the library's questions about Python's objects.
#include "torch/interpreter.h"

#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"

namespace slimgrad::python {
namespace {

class PythonInterpreter final : public detail::Interpreter {
 public:
  explicit PythonInterpreter(py::object answers) : answers_(std::move(answers)) {}

  [[nodiscard]] bool is_parameter(const at::Tensor& tensor) const override { return ask("is_parameter", tensor); }
  [[nodiscard]] bool has_effect(const std::string& name) const override { return ask("has_effect", name); }
  [[nodiscard]] bool has_other_threads() const override { return ask("has_other_threads"); }
  [[nodiscard]] std::vector<at::Tensor> results_to_be_dropped() const override {
    return ask<std::vector<at::Tensor>>("results_to_be_dropped");
  }
  [[nodiscard]] double allowed_share_of(c10::Device device) const override {
    return ask<double>("allowed_share_of", device);
  }

  [[nodiscard]] bool has_own_object(const at::Tensor& tensor) const override {
    const py::gil_scoped_acquire gil;
    const py::object object = py::cast(tensor);
    if (!py::type::handle_of(object).is(py::handle(THPVariableClass))) return true;
    // A compiled graph marks its results' dynamic sizes, for the sake of the next graph that is traced.
    for (const py::handle name : object.attr("__dict__")) {
      if (!name.cast<std::string_view>().starts_with("_dynamo_")) return true;
    }
    return false;
  }

 private:
  template <typename Answer = bool, typename... Arguments>
  Answer ask(const char* question, const Arguments&... arguments) const {
    const py::gil_scoped_acquire gil;
    const Uncompiled uncompiled;
    return answers_.attr(question)(arguments...).template cast<Answer>();
  }

  py::object answers_;
};

const py::object& set_eval_frame() {
  static const auto* const function =
      new py::object(py::module_::import("torch").attr("_C").attr("_dynamo").attr("eval_frame").attr("set_eval_frame"));
  return *function;
}

}  // namespace

Uncompiled::Uncompiled() : callback_(set_eval_frame()(py::none())) {}

Uncompiled::~Uncompiled() {
  const py::error_scope pending_error;
  Py_XDECREF(PyObject_CallOneArg(set_eval_frame().ptr(), callback_.ptr()));
}

void bind_interpreter(py::module_& parent) {
  parent.def_submodule("interpreter").def("answer_from", [](py::object answers) {
    set_eval_frame();
    detail::Interpreter::installed() = new PythonInterpreter(std::move(answers));  // never destroyed
  });
}

}  // namespace slimgrad::python
