#include "bindings.h"
#include "rules/substitution.h"

namespace slimgrad::python {

// As in C++, an operation is PyTorch's own function under a guard, so it takes every spelling that PyTorch's does.
void bind_functional(py::module_& parent) {
  parent.def_submodule("functional")
      .def("call_substituted", [](const py::object& function, const py::tuple& arguments) {
        const detail::SubstitutionGuard guard;
        return function(*arguments);
      });
}

}  // namespace slimgrad::python
