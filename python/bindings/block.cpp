// `__enter__` and `__exit__` for slimgrad's context managers. Python handles a pending signal on entering any function
// written in Python, before its first line, so Ctrl-C during a block's last operator would skip such an `__exit__`.
#include "bindings.h"

// Needs Python.h first.
#include <frameobject.h>

namespace slimgrad::python {
namespace {

/// The running generator or coroutine, as a number, or 0. Only these can leave a block on another thread.
uintptr_t running_generator() {
  PyFrameObject* const frame = PyEval_GetFrame();
  if (frame == nullptr) return 0;
  const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto flags = static_cast<unsigned>(reinterpret_cast<PyCodeObject*>(code.ptr())->co_flags);
  constexpr unsigned kResumable = unsigned{CO_GENERATOR} | unsigned{CO_COROUTINE} | unsigned{CO_ASYNC_GENERATOR};
  return (flags & kResumable) != 0 ? reinterpret_cast<uintptr_t>(frame) : 0;
}

struct OpenBlock {
  py::object guard;
  uintptr_t generator = running_generator();
  unsigned long thread = PyThread_get_thread_ident();
};

using OpenBlocks = std::vector<OpenBlock>;

OpenBlocks& open_blocks_of(const py::object& manager) {
  constexpr const char* kAttribute = "_open_blocks";
  if (!py::hasattr(manager, kAttribute)) {
    manager.attr(kAttribute) =
        py::capsule(new OpenBlocks, [](void* blocks) { delete static_cast<OpenBlocks*>(blocks); });
  }
  return *manager.attr(kAttribute).cast<py::capsule>().get_pointer<OpenBlocks>();
}

py::object enter_block(const py::object& manager) {
  py::object guard = manager.attr("_open")();
  open_blocks_of(manager).push_back({std::move(guard)});
  return manager;
}

void exit_block(const py::object& manager, const py::handle error_type, py::handle /*error*/, py::handle /*trace*/) {
  OpenBlocks& blocks = open_blocks_of(manager);
  if (blocks.empty()) throw std::runtime_error("slimgrad: __exit__ was called without __enter__. Use `with`.");
  // The latest block of this generator, or else of this thread, or else of any.
  const OpenBlock here;
  const auto likeness = [&](const OpenBlock& block) {
    return std::pair(here.generator != 0 && block.generator == here.generator, block.thread == here.thread);
  };
  const auto found = std::ranges::max_element(blocks.rbegin(), blocks.rend(), {}, likeness);
  const py::object guard = std::move(found->guard);
  blocks.erase(std::next(found).base());
  if (!guard.is_none()) guard.attr("close")(/*has_failed=*/!error_type.is_none());
}

}  // namespace

void bind_block(py::module_& parent) {
  const py::object type = py::module_::import("builtins").attr("type")("Block", py::tuple(), py::dict());
  type.attr("__module__") = parent.attr("__name__");
  type.attr("__enter__") = py::cpp_function(enter_block, py::name("__enter__"), py::is_method(type));
  type.attr("__exit__") = py::cpp_function(exit_block, py::name("__exit__"), py::is_method(type));
  parent.attr("Block") = type;
}

}  // namespace slimgrad::python
