// Puts the library's saved-tensor hooks on Python's stack, where they nest with everyone else's.
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "saved_parameters.h"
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

// Unpacking may wait for a step's lock, whose owner may be waiting for Python's.
at::Tensor unpack_without_gil(detail::SavedTensor& saved) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  return saved.unpack();
}

PyObject* pack_saved_tensor(PyObject* hook, PyObject* tensor) {
  HANDLE_TH_ERRORS
  return make_capsule(capsule_content<detail::SavedTensorHook>(hook)->pack(THPVariable_Unpack(tensor)));
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_saved_tensor(PyObject* /*self*/, PyObject* saved) {
  HANDLE_TH_ERRORS
  return THPVariable_Wrap(unpack_without_gil(*capsule_content<detail::SavedTensor>(saved)));
  END_HANDLE_TH_ERRORS
}

PyMethodDef pack_method{"slimgrad_pack", pack_saved_tensor, METH_O, nullptr};
PyMethodDef unpack_method{"slimgrad_unpack", unpack_saved_tensor, METH_O, nullptr};

c10::SafePyObject owned(PyObject* object) {
  return {object, getPyInterpreter()};
}

class PythonAwareHooks final : public detail::AutogradHooks {
 public:
  using AutogradHooks::AutogradHooks;

  at::Tensor call_unpack_hook() override { return unpack_without_gil(*saved_); }

  // Compiled autograd calls the hook itself.
  [[nodiscard]] std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    const py::gil_scoped_acquire gil;
    return std::pair(owned(PyCFunction_New(&unpack_method, nullptr)), owned(make_capsule(saved_)));
  }
};

class PythonHookStack final : public detail::HookStack {
 public:
  void push(std::shared_ptr<detail::SavedTensorHook> hook) override {
    const py::gil_scoped_acquire gil;
    const auto capsule = py::reinterpret_steal<py::object>(make_capsule(std::move(hook)));
    at::SavedTensorDefaultHooks::push_hooks(owned(PyCFunction_New(&pack_method, capsule.ptr())),
                                            owned(PyCFunction_New(&unpack_method, nullptr)));
  }

  void pop() override { at::SavedTensorDefaultHooks::pop_hooks(); }

  std::unique_ptr<detail::AutogradHooks> adapt(detail::SavedTensorHook& hook) override {
    return std::make_unique<PythonAwareHooks>(hook);
  }
};

}  // namespace

const detail::SavedTensor* saved_tensor_in(const detail::AutogradSavedVariable& variable) {
  const auto hook_and_data = variable.retrieve_unpack_hook_data();
  if (!hook_and_data) return nullptr;
  PyObject* const hook = hook_and_data->first.ptr(getPyInterpreter());
  if (PyCFunction_Check(hook) == 0 || PyCFunction_GetFunction(hook) != unpack_saved_tensor) return nullptr;
  return capsule_content<detail::SavedTensor>(hook_and_data->second.ptr(getPyInterpreter())).get();
}

void install_hook_stack() {
  at::SavedTensorDefaultHooks::lazy_initialize();
  detail::set_hook_stack(*new PythonHookStack);
}

}  // namespace slimgrad::python
