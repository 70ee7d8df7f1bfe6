#include "slimgrad/modules.h"

#include <optional>

#include "bindings.h"
#include "slimgrad/skip_init.h"

namespace slimgrad::python {
namespace {

/// A guard that ends when it is told to, not when Python collects it.
struct ClosableSkipInit {
  std::optional<SkipInit> guard{std::in_place};
};

}  // namespace

void bind_modules(py::module_& parent) {
  py::module_ module = parent.def_submodule("modules");
  module.def("existing_device", &detail::existing_device, py::arg("call"), py::arg("device"));
  py::class_<ClosableSkipInit>(module, "SkipInit").def(py::init()).def("close", [](ClosableSkipInit& self) {
    self.guard.reset();
  });
}

}  // namespace slimgrad::python
