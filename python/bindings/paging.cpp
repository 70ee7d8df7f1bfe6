#include <slimgrad/paged.h>

#include "bindings.h"
#include "scope/state.h"

namespace slimgrad::python {
namespace {

using NoGil = py::call_guard<py::gil_scoped_release>;

detail::ScopePaging* paging_of(const Scope& scope) {
  return detail::ScopeState::of(scope).paging();
}

detail::TensorSource source_from(py::object list_tensors) {
  const std::shared_ptr<py::object> shared(new py::object(std::move(list_tensors)), [](py::object* function) {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    delete function;
  });
  return [shared] {
    const py::gil_scoped_acquire gil;
    const Uncompiled uncompiled;
    return (*shared)().cast<std::vector<at::Tensor>>();
  };
}

/// What a `with` block or an optimiser's step holds, until it is closed.
template <typename Guard>
struct Open {
  std::unique_ptr<Guard> guard;
};

}  // namespace

void bind_paging(py::module_& parent) {
  py::module_ module = parent.def_submodule("paging");

  using OpenBirths = Open<detail::Births>;
  py::class_<OpenBirths>(module, "Births")
      .def(py::init([](const std::string& place, const std::optional<std::string>& spill_folder) {
        return OpenBirths{std::make_unique<detail::Births>(std::make_shared<detail::Place>(place, spill_folder))};
      }))
      .def("check",
           [](const OpenBirths& open) {
             if (open.guard) open.guard->place().throw_if_failed();
           })
      .def("close", [](OpenBirths& open, bool has_failed) {
        const auto births = std::move(open.guard);
        if (births && !has_failed) births->place().throw_if_failed();
      });

  using OpenResults = Open<detail::ResultsManaged>;
  py::class_<OpenResults>(module, "ResultsManaged")
      .def(py::init([](const Scope& scope) {
        return OpenResults{paging_of(scope) != nullptr ? paging_of(scope)->manage_results() : nullptr};
      }))
      .def("close", [](OpenResults& open) { open.guard = nullptr; });

  module.def("set_source", [](const Scope& scope, py::object list_tensors) {
    if (auto* const paging = paging_of(scope)) paging->add_source(nullptr, source_from(std::move(list_tensors)));
  });
  module.def(
      "manage_now",
      [](const Scope& scope) {
        if (auto* const paging = paging_of(scope)) paging->manage_now();
      },
      NoGil());
  module.def(
      "pages_any",
      [](const Scope& scope, const std::vector<at::Tensor>& weights) {
        return paging_of(scope) != nullptr && paging_of(scope)->pages_any(weights);
      },
      NoGil());
  module.def(
      "begin_optimizer",
      [](const Scope& scope, const std::vector<at::Tensor>& tensors,
         const std::vector<std::pair<c10::Device, int64_t>>& coming_bytes) {
        return OpenResults{paging_of(scope)->begin_optimizer(tensors, coming_bytes, /*is_state_listed=*/true)};
      },
      NoGil());
}

}  // namespace slimgrad::python
