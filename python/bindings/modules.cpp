#include "slimgrad/modules.h"

#include <memory>
#include <thread>

#include "bindings.h"
#include "slimgrad/skip_init.h"

namespace slimgrad::python {
namespace {

/// One `with skip_init():` block: the library's guard, and `mode` on PyTorch's stack of function modes.
class SkipInitBlock {
 public:
  explicit SkipInitBlock(const py::object& mode) { torch_c_.attr("_push_on_torch_function_stack")(mode); }
  SkipInitBlock(const SkipInitBlock&) = delete;

  ~SkipInitBlock() {
    if (is_on_its_thread()) {
      if (guard_) Py_XDECREF(PyObject_CallMethod(torch_c_.ptr(), "_pop_torch_function_stack", nullptr));
    } else {
      std::ignore = guard_.release();  // the other thread still uses it
    }
  }

  void close(bool /*has_failed*/) {
    if (!is_on_its_thread()) {
      throw std::runtime_error(
          "slimgrad.skip_init: the block ended on another thread than it began on, and PyTorch's function modes can't "
          "follow. It is still in force on the first thread. Don't yield or await inside it.");
    }
    guard_.reset();
    torch_c_.attr("_pop_torch_function_stack")();
  }

 private:
  [[nodiscard]] bool is_on_its_thread() const { return thread_ == std::this_thread::get_id(); }

  py::module_ torch_c_ = py::module_::import("torch._C");
  std::unique_ptr<SkipInit> guard_ = std::make_unique<SkipInit>();
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace

void bind_modules(py::module_& parent) {
  py::module_ module = parent.def_submodule("modules");
  module.def("existing_device", &detail::existing_device, py::arg("call"), py::arg("device"));
  py::class_<SkipInitBlock>(module, "SkipInit").def(py::init<py::object>()).def("close", &SkipInitBlock::close);
}

}  // namespace slimgrad::python
