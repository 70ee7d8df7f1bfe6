// Puts the library's saved-tensor hooks on Python's stack, where they nest with everyone else's.
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "scope/packed_tensor.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::python {
namespace {

// These run for every saved tensor, so they use the C API: pybind11's dispatch would double their cost.
template <typename T>
std::shared_ptr<T>& capsule_content(PyObject* capsule) {
  return *static_cast<std::shared_ptr<T>*>(PyCapsule_GetPointer(capsule, nullptr));
}

template <typename T>
PyObject* make_capsule(std::shared_ptr<T> content) {
  return PyCapsule_New(new std::shared_ptr<T>(std::move(content)), nullptr,
                       [](PyObject* capsule) { delete &capsule_content<T>(capsule); });
}

PyObject* pack_saved_tensor(PyObject* hook, PyObject* tensor) {
  HANDLE_TH_ERRORS
  return make_capsule(capsule_content<detail::SavedTensorHook>(hook)->pack(THPVariable_Unpack(tensor)));
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_saved_tensor(PyObject* /*self*/, PyObject* saved) {
  HANDLE_TH_ERRORS
  detail::SavedTensor& content = *capsule_content<detail::SavedTensor>(saved);
  at::Tensor tensor;
  {
    const py::gil_scoped_release released;
    tensor = content.unpack();
  }
  return THPVariable_Wrap(tensor);
  END_HANDLE_TH_ERRORS
}

PyMethodDef pack_method{"slimgrad_pack", pack_saved_tensor, METH_O, nullptr};
PyMethodDef unpack_method{"slimgrad_unpack", unpack_saved_tensor, METH_O, nullptr};

PyObject* make_pack_function(std::shared_ptr<detail::SavedTensorHook> hook) {
  const auto capsule = py::reinterpret_steal<py::object>(make_capsule(std::move(hook)));
  return PyCFunction_New(&pack_method, capsule.ptr());
}

// A scope pushes its hook for every operator. Those functions are never freed, so the stack can borrow them without
// counting references, and so without Python's lock.
class PythonHookStack final : public detail::HookStack {
 public:
  void push(std::shared_ptr<detail::SavedTensorHook> hook) override {
    PyObject* pack = scopes_pack_;
    if (hook != detail::SaveCollector::hook()) {
      const py::gil_scoped_acquire gil;
      pack = make_pack_function(std::move(hook));
    }
    at::SavedTensorDefaultHooks::push_hooks({pack, interpreter_}, {unpack_, interpreter_});
  }

  void pop() override {
    auto [pack, unpack] = at::SavedTensorDefaultHooks::pop_hooks();
    if (pack.ptr(interpreter_) == scopes_pack_) pack.release();
    if (unpack.ptr(interpreter_) == unpack_) unpack.release();
  }

 private:
  c10::impl::PyInterpreter* interpreter_ = getPyInterpreter();
  PyObject* scopes_pack_ = make_pack_function(detail::SaveCollector::hook());
  PyObject* unpack_ = PyCFunction_New(&unpack_method, nullptr);
};

}  // namespace

void install_hook_stack() {
  at::SavedTensorDefaultHooks::lazy_initialize();
  detail::set_hook_stack(*new PythonHookStack);
}

}  // namespace slimgrad::python
