// Each file here binds one public header, and holds no logic.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace slimgrad::python {

namespace py = pybind11;

/// While it lives, `torch.compile` leaves the Python code that this thread calls alone. It needs Python's lock.
class [[gnu::visibility("hidden")]] Uncompiled {  // as pybind11's classes are
 public:
  Uncompiled();
  ~Uncompiled();
  Uncompiled(const Uncompiled&) = delete;
  Uncompiled& operator=(const Uncompiled&) = delete;

 private:
  py::object callback_;
};

void install_hook_stack();
void bind_block(py::module_& parent);
void bind_interpreter(py::module_& parent);
void bind_custom_functions(py::module_& parent);
void bind_functional(py::module_& parent);
void install_module_finder(py::module_& module);
void bind_scope(py::module_& parent);
void bind_paging(py::module_& parent);
void bind_profile(py::module_& parent);
void bind_checkpoint(py::module_& parent);
void bind_modules(py::module_& parent);

}  // namespace slimgrad::python
