#include <torch/csrc/Exceptions.h>
#include <torch/version.h>

#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  using namespace slimgrad::python;
  // c10's errors become the exceptions that PyTorch makes of them, without a C++ stack trace in the message.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });
  module.attr("torch_version") = TORCH_VERSION;
  install_hook_stack();
  bind_block(module);
  bind_interpreter(module);
  bind_custom_functions(module);
  bind_functional(module);
  bind_scope(module);
  bind_paging(module);
  bind_profile(module);
  bind_checkpoint(module);
  bind_modules(module);
}
