// Finds the module that an operator runs in from Python's call stack. Forward hooks would tell too, but they change
// the model, turn off PyTorch's fast paths and show up in torch.compile.
#include "bindings.h"
#include "budget/module_path.h"

// Needs Python.h first.
#include <frameobject.h>

namespace slimgrad::python {
namespace {

// Never destroyed: the interpreter may be gone by then.
PyObject* module_call_code = nullptr;
PyObject* known_places = nullptr;
PyObject* name_of_module = nullptr;

py::object innermost_module_frame() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw))).ptr() == module_call_code)
      break;
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return frame;
}

detail::ModulePath find_place() {
  const py::gil_scoped_acquire gil;
  const py::object frame = innermost_module_frame();
  if (!frame) return nullptr;
  static const py::handle locals = PyUnicode_InternFromString("f_locals");
  static const py::handle self = PyUnicode_InternFromString("self");
  const py::object called = frame.attr(locals)[self];
  const py::int_ id(reinterpret_cast<uintptr_t>(called.ptr()));
  auto name = py::reinterpret_borrow<py::object>(PyDict_GetItem(known_places, id.ptr()));
  if (!name) name = py::handle(name_of_module)(frame);
  return std::make_shared<const std::string>(name.cast<std::string_view>());
}

}  // namespace

void install_module_finder(py::module_& module) {
  module.def("name_modules_by", [](py::object code, py::dict known, py::object name_of) {
    module_call_code = code.release().ptr();
    known_places = known.release().ptr();
    name_of_module = name_of.release().ptr();
    detail::set_module_finder(find_place);
  });
}

}  // namespace slimgrad::python
