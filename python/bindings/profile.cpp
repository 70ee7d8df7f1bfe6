#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>

#include "bindings.h"
#include "kernels/cpu/loops.h"
#include "profile/batch_search.h"
#include "profile/script_profiler.h"
#include "profile/summary.h"

namespace slimgrad::python {
namespace {

template <typename T>
std::string printed(const T& value) {
  return c10::str(value);
}

template <Profile::Totals (Profile::*kTotals)() const>
py::dict totals_as_dict(const Profile& profile) {
  return py::dict(py::cast((profile.*kTotals)()));
}

/// As `Scope` takes it.
py::object budget_of(const Profile::Forecast& forecast) {
  return forecast.budget_bytes == kMinBudget ? py::cast("min") : py::cast(forecast.budget_bytes);
}

void save_profile(const Profile& profile, const std::filesystem::path& path) {
  try {
    profile.save_html(path);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, path.c_str());
    throw py::error_already_set();
  }
}

/// Ctrl-C and `sys.exit` are no `Exception`.
bool is_fatal_in_python(const std::exception& error) {
  const auto* const raised = dynamic_cast<const py::error_already_set*>(&error);
  if (raised == nullptr) return detail::is_out_of_memory(error);
  const py::gil_scoped_acquire gil;
  return !raised->matches(PyExc_Exception) || raised->matches(PyExc_MemoryError) ||
         raised->matches(py::module_::import("torch").attr("OutOfMemoryError"));
}

void bind_profile_results(py::module_& module) {
  py::class_<Profile::SavedTensor>(module, "SavedTensor", "A tensor that is saved for backward.")
      .def_readonly("module", &Profile::SavedTensor::module)
      .def_readonly("made_by", &Profile::SavedTensor::made_by)
      .def_readonly("type", &Profile::SavedTensor::type)
      .def_readonly("bytes", &Profile::SavedTensor::bytes)
      .def_readonly("treatment", &Profile::SavedTensor::treatment)
      .def_readonly("reason", &Profile::SavedTensor::reason)
      .def("__repr__", [](const Profile::SavedTensor& tensor) {
        return py::str("SavedTensor(module={!r}, made_by={!r}, bytes={}, treatment={!r})")
            .format(tensor.module, tensor.made_by, tensor.bytes, tensor.treatment);
      });

  py::class_<Profile::Forecast>(module, "Forecast", "What a step would hold and take under `Scope(budget)`.")
      .def_property_readonly("budget", budget_of)
      .def_readonly("peak_bytes", &Profile::Forecast::peak_bytes)
      .def_readonly("seconds", &Profile::Forecast::seconds)
      .def("__repr__", [](const Profile::Forecast& forecast) {
        return py::str("Forecast(budget={!r}, peak_bytes={}, seconds={:.3g})")
            .format(budget_of(forecast), forecast.peak_bytes, forecast.seconds);
      });

  py::class_<Profile>(module, "Profile", "What `profile` found. It prints as a short table.")
      .def_readonly("peak_bytes", &Profile::peak_bytes)
      .def_readonly("resident_bytes", &Profile::resident_bytes)
      .def_readonly("seconds", &Profile::seconds)
      .def_readonly("has_scope", &Profile::has_scope)
      .def_readonly("weight_bytes", &Profile::weight_bytes)
      .def_readonly("optimizer_bytes", &Profile::optimizer_bytes)
      .def_readonly("gradient_bytes", &Profile::gradient_bytes)
      .def_readonly("activation_bytes", &Profile::activation_bytes)
      .def_readonly("saved", &Profile::saved)
      .def_readonly("forecasts", &Profile::forecasts)
      .def_property_readonly("peak_phase", [](const Profile& profile) { return detail::name_of(profile.peak_phase); })
      .def_property_readonly("saved_by_module", totals_as_dict<&Profile::saved_by_module>)
      .def_property_readonly("saved_by_operator", totals_as_dict<&Profile::saved_by_operator>)
      .def_property_readonly("advice", &Profile::advice)
      .def("save_html", save_profile, py::arg("path"), "Writes one page that needs no other file.")
      .def("__repr__", printed<Profile>);

  py::class_<LargestBatch>(module, "LargestBatch", "What `largest_batch` found.")
      .def_readonly("plain", &LargestBatch::plain)
      .def_readonly("slim", &LargestBatch::slim)
      .def("__repr__", printed<LargestBatch>);
}

/// One forward of a step that is being recorded. Python may destroy it anywhere, where nothing may be thrown.
class RecordedForward {
 public:
  explicit RecordedForward(const Scope& scope) : guard_(scope.enter()) {}
  ~RecordedForward() noexcept { guard_.abandon(); }
  RecordedForward(const RecordedForward&) = delete;
  RecordedForward& operator=(const RecordedForward&) = delete;

  void close(bool has_failed) { has_failed ? guard_.abandon() : guard_.leave(); }

 private:
  Scope::Guard guard_;
};

void bind_script_profiler(py::module_& module) {
  using NoGil = py::call_guard<py::gil_scoped_release>;
  using detail::ScriptProfiler;
  py::enum_<ScriptProfiler::Ending>(module, "Ending")
      .value("WHOLE", ScriptProfiler::Ending::kWhole)
      .value("INTERRUPTED", ScriptProfiler::Ending::kInterrupted)
      .value("OUT_OF_MEMORY", ScriptProfiler::Ending::kOutOfMemory);
  py::class_<RecordedForward>(module, "RecordedForward").def("close", &RecordedForward::close, NoGil());
  py::class_<ScriptProfiler>(module, "ScriptProfiler")
      .def(py::init<std::string>())
      .def("begin_step", &ScriptProfiler::begin_step, NoGil())
      .def("end_step", &ScriptProfiler::end_step, NoGil())
      .def("step_count", &ScriptProfiler::step_count)
      .def("is_in_step", &ScriptProfiler::is_in_step)
      .def("has_seen_backward", &ScriptProfiler::has_seen_backward)
      .def("is_recording", [](const ScriptProfiler& profiler) { return profiler.recording_scope().has_value(); })
      .def(
          "record_forward",
          [](const ScriptProfiler& profiler) {
            const auto& scope = profiler.recording_scope();
            return scope ? std::make_unique<RecordedForward>(*scope) : nullptr;
          },
          NoGil())
      .def("is_report_due", &ScriptProfiler::is_report_due)
      .def("close", &ScriptProfiler::close, NoGil())
      .def("report", &ScriptProfiler::report, NoGil());
}

}  // namespace

void bind_profile(py::module_& parent) {
  py::module_ module = parent.def_submodule("profile");
  using NoGil = py::call_guard<py::gil_scoped_release>;
  using Tensors = std::vector<at::Tensor>;
  bind_profile_results(module);

  py::class_<detail::Holdings>(module, "Holdings").def(py::init<Tensors, Tensors>());
  bind_script_profiler(module);

  module.def("summarize", detail::summarize);
  module.def(
      "profile",
      [](const std::function<void()>& step, const std::function<void()>& trial, std::optional<c10::Device> device,
         const std::function<detail::Holdings()>& holdings) {
        return detail::profile_step(step, trial, device, holdings, {detail::Audience::Kind::kPython});
      },
      NoGil());
  module.def(
      "largest_batch",
      [](const detail::MakeStep& make_step, int64_t limit_bytes, std::optional<c10::Device> device,
         const Tensors& leaves) {
        return detail::search_batch(make_step, limit_bytes, device, leaves, is_fatal_in_python);
      },
      NoGil());
  module.def("simd_level", [] {
    constexpr std::array kLevels{"portable", "AVX2", "AVX-512"};
    return kLevels[static_cast<size_t>(detail::cpu::simd_level())];
  });
}

}  // namespace slimgrad::python
