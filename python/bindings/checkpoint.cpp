#include <c10/core/SafePyObject.h>
#include <pybind11/operators.h>
#include <slimgrad/checkpoint.h>
#include <slimgrad/checkpointed_layer.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include <memory>
#include <utility>
#include <vector>

#include "bindings.h"
#include "checkpoint/watcher.h"
#include "saved_parameters.h"

namespace slimgrad::python {
namespace {

// A Python callable that a graph may call, and release, on any thread.
class GraphCallback {
 public:
  explicit GraphCallback(py::object function)
      : function_(std::make_shared<c10::SafePyObject>(function.release().ptr(), getPyInterpreter())) {}

  void operator()(const std::vector<at::Tensor>& tensors) const {
    const py::gil_scoped_acquire gil;
    handle()(tensors);
  }

  at::Tensor operator()(const at::Tensor& input) const {
    const py::gil_scoped_acquire gil;
    const py::object output = handle()(input);
    TORCH_CHECK_TYPE(THPVariable_Check(output.ptr()), "slimgrad.CheckpointedLayer.forward: forward_fn returned a ",
                     Py_TYPE(output.ptr())->tp_name, ". Return one tensor, or use slimgrad.checkpoint.");
    return output.cast<at::Tensor>();
  }

 private:
  [[nodiscard]] py::handle handle() const { return function_->ptr(getPyInterpreter()); }

  std::shared_ptr<c10::SafePyObject> function_;
};

void bind_checkpoint_config(py::module_& module) {
  py::enum_<CheckpointStrategy>(module, "CheckpointStrategy")
      .value("EVERY_N", CheckpointStrategy::EveryN)
      .value("SELECTIVE", CheckpointStrategy::Selective)
      .value("ALL", CheckpointStrategy::All)
      .value("NONE", CheckpointStrategy::None);

  using Config = CheckpointConfig;
  const Config defaults;
  const auto fields = [](const Config& config) {
    return py::make_tuple(config.strategy, config.checkpoint_layers, config.cpu_offload, config.interval);
  };
  py::class_<Config>(module, "CheckpointConfig", "Which layers are checkpointed. The default is every second one.")
      .def(py::init<CheckpointStrategy, std::vector<int64_t>, bool, int64_t>(), py::arg("strategy") = defaults.strategy,
           py::arg("checkpoint_layers") = defaults.checkpoint_layers, py::arg("cpu_offload") = defaults.cpu_offload,
           py::arg("interval") = defaults.interval)
      .def_readwrite("strategy", &Config::strategy)
      .def_readwrite("checkpoint_layers", &Config::checkpoint_layers, "The indices that SELECTIVE selects, as a copy.")
      .def_readwrite("cpu_offload", &Config::cpu_offload, "Whether stored inputs wait in host memory.")
      .def_readwrite("interval", &Config::interval, "EVERY_N selects the indices that are divisible by it.")
      .def_static("every_n", &Config::every_n, py::arg("n") = defaults.interval)
      .def_static(
          "selective",
          [](const py::iterable& indices) { return Config::selective(py::list(indices).cast<std::vector<int64_t>>()); },
          py::arg("indices"))
      .def_static("all", &Config::all)
      .def_static("none", &Config::none)
      .def("should_checkpoint", &Config::should_checkpoint, py::arg("layer_idx"))
      .def(py::self == py::self)  // NOLINT(misc-redundant-expression): pybind11's notation
      .def("__reduce__", [=](const Config& config) { return py::make_tuple(py::type::of<Config>(), fields(config)); })
      .def("__repr__", [=](const Config& config) {
        return py::str("CheckpointConfig(strategy={}, checkpoint_layers={}, cpu_offload={}, interval={})")
            .format(*fields(config));
      });
}

void bind_checkpoint_stats(py::module_& module) {
  using Stats = CheckpointStats;
  py::class_<Stats>(module, "CheckpointStats", "What a checkpointed layer holds, has recomputed and has saved.")
      .def(py::init<int64_t, int64_t, int64_t>(), py::arg("num_checkpoints") = 0, py::arg("recompute_count") = 0,
           py::arg("memory_saved_bytes") = 0)
      .def_readonly("num_checkpoints", &Stats::num_checkpoints, "The forwards whose inputs are held now.")
      .def_readonly("recompute_count", &Stats::recompute_count, "The second runs so far.")
      .def_readonly("memory_saved_bytes", &Stats::memory_saved_bytes,
                    "Of the last checkpointed forward: what autograd would have kept, less what is kept.")
      .def(py::self + py::self)
      .def(py::self == py::self)  // NOLINT(misc-redundant-expression): pybind11's notation
      .def("__reduce__",
           [](const Stats& stats) {
             return py::make_tuple(py::type::of<Stats>(), py::make_tuple(stats.num_checkpoints, stats.recompute_count,
                                                                         stats.memory_saved_bytes));
           })
      .def("__repr__", [](const Stats& stats) { return c10::str(stats); });
}

}  // namespace

void bind_checkpoint(py::module_& parent) {
  using detail::LayerState;
  py::module_ module = parent.def_submodule("checkpoint");
  bind_checkpoint_config(module);
  bind_checkpoint_stats(module);

  module.def("is_recomputing", &is_recomputing);
  module.def("should_unset_new_buffers", &detail::should_unset_new_buffers);
  module.def("segment_bounds", &detail::segment_bounds);
  module.def("check_layer_index", &detail::check_layer_index);
  module.def("run", [](const std::vector<at::Tensor>& inputs, const py::object& first, py::object again,
                       const py::object& tensors_in) {
    const detail::GraphMark mark;
    py::object result;
    detail::run_checkpointed(inputs, [&] { result = first(); }, GraphCallback(std::move(again)));
    keep_saved_parameters(tensors_in(result).cast<std::vector<at::Tensor>>(), mark);
    return result;
  });

  py::class_<detail::GradientFence>(module, "GradientFence")
      .def(py::init<const std::vector<at::Tensor>&>())
      .def("close", &detail::GradientFence::close);

  py::class_<LayerState>(module, "LayerState")
      .def(py::init<>())
      .def("forward",
           [](LayerState& state, py::object function, const at::Tensor& input, int64_t layer_idx,
              const CheckpointConfig& config) {
             const detail::GraphMark mark;
             at::Tensor output = state.forward(GraphCallback(std::move(function)), input, layer_idx, config);
             keep_saved_parameters({output}, mark);
             return output;
           })
      .def("backward", torch::wrap_pybind_function_no_gil([](LayerState& state, const at::Tensor& grad_output) {
             return state.backward(grad_output);
           }))
      .def("clear", &LayerState::clear)
      .def("stats", &LayerState::stats)
      // A copy starts afresh. A parametrized module copies its attributes without asking `__getstate__`.
      .def("__deepcopy__", [](const LayerState& /*state*/, const py::dict& /*memo*/) { return LayerState(); });
}

}  // namespace slimgrad::python
