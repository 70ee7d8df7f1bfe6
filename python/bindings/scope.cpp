#include <slimgrad/scope.h>

#include <thread>

#include "bindings.h"
#include "rules/op_rule.h"
#include "scope/dispatcher.h"
#include "scope/state.h"
#include "scope/step.h"
#include "torch/intercept.h"

namespace slimgrad::python {
namespace {

struct WarnInPython final : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    const py::gil_scoped_acquire gil;
    if (PyErr_WarnEx(PyExc_UserWarning, warning.msg().c_str(), 1) != 0) throw py::error_already_set();
  }
};

py::tuple fields_of(const ScopeStats& s) {
  return py::make_tuple(s.peak_bytes, s.plain_saved_bytes, s.kept_bytes, s.dropped_bytes, s.packed_bytes,
                        s.recomputed_bytes, s.offloaded_bytes, s.over_budget_bytes, s.recomputed_ops,
                        s.recompute_seconds, s.tiled_bytes, s.paged_bytes, s.paged_written_bytes);
}

ScopeStats stats_from(const py::tuple& fields) {
  const auto at = [&](size_t index) { return index < fields.size() ? fields[index].cast<int64_t>() : 0; };
  return {at(0),  at(1),  at(2), at(3), at(4), at(5), at(6), at(7), at(8), fields[9].cast<double>(),
          at(10), at(11), at(12)};
}

/// One `with scope:` block. The GIL guards the list of those that are open.
class Entered {
 public:
  Entered(const Scope& native, const py::object& wrapper) : scope(wrapper), guard_(enter(native)) {
    open().push_back(this);
  }
  Entered(const Entered&) = delete;

  // Python may destroy this anywhere, where nothing may be thrown.
  ~Entered() noexcept {
    std::erase(open(), this);
    guard_.abandon();
  }

  void close(bool has_failed) {
    std::erase(open(), this);
    try {
      const py::gil_scoped_release no_gil;
      has_failed ? guard_.abandon() : guard_.leave();
    } catch (const BudgetError&) {
      undo();
      throw;
    }
  }

  void undo() {
    for (const auto& [key, callback] : std::exchange(on_refusal, py::dict())) callback();
  }

  /// The outermost comes first.
  static std::vector<Entered*> on_this_thread() {
    std::vector<Entered*> found = open();
    std::erase_if(found, [](const Entered* entered) { return entered->thread_ != std::this_thread::get_id(); });
    return found;
  }

  py::weakref scope;
  /// Functions to call if the block ends in BudgetError, under keys of the caller's choice.
  py::dict on_refusal;

 private:
  static Scope::Guard enter(const Scope& native) {
    const py::gil_scoped_release no_gil;
    return native.enter();
  }

  static std::vector<Entered*>& open() {
    static auto* const blocks = new std::vector<Entered*>;  // Python may outlive static objects
    return *blocks;
  }

  Scope::Guard guard_;
  std::thread::id thread_ = std::this_thread::get_id();
};

// The exception's class is Python's, since it derives from torch.OutOfMemoryError.
void set_python_error(const BudgetError& error) {
  const py::object type = py::module_::import("slimgrad").attr("BudgetError");
  // Lightning's finder goes by these words, and not by the exception's class. Others rebuild the error from its text.
  const std::string hint =
      c10::str(" Batch-size finders treat this like \"CUDA out of memory\". (needed_bytes=", error.needed_bytes, ")");
  py::set_error(type, type(error.what() + hint, error.needed_bytes));
}

void raise_in_operator(const BudgetError& error, bool was_undone) {
  const py::gil_scoped_acquire gil;
  const std::vector<Entered*> blocks = Entered::on_this_thread();
  if (blocks.empty()) return;  // C++ code has entered the scope
  if (was_undone) {
    const Paused paused;
    blocks.front()->undo();
  }
  set_python_error(error);
  throw py::error_already_set();
}

}  // namespace

void bind_scope(py::module_& parent) {
  py::module_ module = parent.def_submodule("scope");
  using NoGil = py::call_guard<py::gil_scoped_release>;
  module.attr("MIN_BUDGET") = kMinBudget;
  module.attr("AUTO_LIMIT") = kAutoLimit;
  module.attr("INTERCEPT_KEY") = detail::kInterceptKey;
  module.def("parse_bytes", parse_bytes);
  module.def("empty_cache", empty_cache, NoGil());
  module.def("note_world_size", detail::note_world_size);
  module.def("keep", keep, NoGil());
  module.def("listed_operators", [] {
    constexpr std::array kNames{"none", "cpu", "all", "accelerators"};
    py::dict listed;
    for (const auto& [name, devices] : detail::listed_operators())
      listed[name.c_str()] = kNames[static_cast<size_t>(devices)];
    return listed;
  });

  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const BudgetError& budget_error) {
      set_python_error(budget_error);
    }
  });

  const auto as_text = [](const ScopeStats& stats) { return c10::str(stats); };
  py::class_<ScopeStats>(module, "ScopeStats", "What a step did. It prints as a small table.")
      .def_readonly("peak_bytes", &ScopeStats::peak_bytes)
      .def_readonly("plain_saved_bytes", &ScopeStats::plain_saved_bytes)
      .def_readonly("kept_bytes", &ScopeStats::kept_bytes)
      .def_readonly("dropped_bytes", &ScopeStats::dropped_bytes)
      .def_readonly("packed_bytes", &ScopeStats::packed_bytes)
      .def_readonly("recomputed_bytes", &ScopeStats::recomputed_bytes)
      .def_readonly("offloaded_bytes", &ScopeStats::offloaded_bytes)
      .def_readonly("over_budget_bytes", &ScopeStats::over_budget_bytes)
      .def_readonly("recomputed_ops", &ScopeStats::recomputed_ops)
      .def_readonly("recompute_seconds", &ScopeStats::recompute_seconds)
      .def_readonly("tiled_bytes", &ScopeStats::tiled_bytes)
      .def_readonly("paged_bytes", &ScopeStats::paged_bytes)
      .def_readonly("paged_written_bytes", &ScopeStats::paged_written_bytes)
      .def("__repr__", as_text)
      .def(py::pickle(&fields_of, &stats_from));  // to gather them from several ranks

  py::class_<Entered>(module, "Entered")
      .def_readonly("scope", &Entered::scope)
      .def_readonly("on_refusal", &Entered::on_refusal)
      .def("close", &Entered::close);
  module.def("entered_on_this_thread", &Entered::on_this_thread, py::return_value_policy::reference);

  py::class_<Scope>(module, "Scope")
      .def(py::init([](std::optional<int64_t> budget_bytes, std::optional<int64_t> limit_bytes,
                       std::optional<std::string> offload, bool verify, bool warns, bool exact,
                       std::optional<std::string> spill_folder) {
        return Scope({budget_bytes, limit_bytes, std::move(offload), verify,
                      warns ? OnOverflow::kWarn : OnOverflow::kRaise, exact, std::move(spill_folder)});
      }))
      .def("enter",
           [](const Scope& scope, const py::object& wrapper) { return std::make_unique<Entered>(scope, wrapper); })
      .def("stats", &Scope::stats, NoGil())
      .def("explain", &Scope::explain, NoGil())
      .def(
          "check_room_for_optimizer",
          [](const Scope& scope, c10::Device device, int64_t bytes, const std::string& name) {
            const c10::WarningUtils::WarningHandlerGuard handled(detail::Step::device_warning_handler);
            detail::ScopeState::of(scope).check_room_for_optimizer(device, bytes, name);
          },
          NoGil())
      .def("wrap_model", [](const Scope& scope) { detail::ScopeState::of(scope).wrap_model(); })
      .def("evict_everything", [](const Scope& scope) { detail::ScopeState::of(scope).evict_everything(); });

  struct Pause {
    std::optional<Paused> guard{std::in_place};
  };
  py::class_<Pause>(module, "Pause").def(py::init()).def("close", [](Pause& pause, bool /*has_failed*/) {
    pause.guard.reset();
  });

  detail::Step::device_warning_handler = new WarnInPython;
  detail::ScopeDispatcher::before_error_in_operator = raise_in_operator;
  install_module_finder(module);
}

}  // namespace slimgrad::python
