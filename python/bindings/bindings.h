// Each file here binds one public header, and holds no logic.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace slimgrad::python {

namespace py = pybind11;

void install_hook_stack();
void bind_block(py::module_& parent);
void bind_functional(py::module_& parent);
void install_module_finder(py::module_& module);
void bind_scope(py::module_& parent);
void bind_profile(py::module_& parent);
void bind_checkpoint(py::module_& parent);
void bind_modules(py::module_& parent);

}  // namespace slimgrad::python
