// What only Python can tell. The bindings install the answers, and a C++ program has none.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace slimgrad::detail {

/// Any thread may call it. Each call takes Python's lock.
class Interpreter {
 public:
  virtual ~Interpreter() = default;

  /// Whether `tensor` looks at the memory of an `nn.Parameter`, frozen or not.
  [[nodiscard]] virtual bool is_parameter(const at::Tensor& tensor) const = 0;

  /// Whether the program has put something on the tensor's Python object, which a saved-tensor hook would lose: a
  /// subclass or an attribute.
  [[nodiscard]] virtual bool has_own_object(const at::Tensor& tensor) const = 0;

  /// Whether an ordered effect has been registered for an extension's operator.
  [[nodiscard]] virtual bool has_effect(const std::string& operator_name) const = 0;

  /// Whether the program has started threads, other than daemons such as a progress bar's.
  [[nodiscard]] virtual bool has_other_threads() const = 0;

  /// What a slimmed model is returning on this thread, if its caller will have dropped that when backward begins.
  [[nodiscard]] virtual std::vector<at::Tensor> results_to_be_dropped() const = 0;

  /// The share of an accelerator's memory that `set_per_process_memory_fraction` allows this process.
  [[nodiscard]] virtual double allowed_share_of(c10::Device device) const = 0;

  /// Null without Python. It lives as long as the process.
  static const Interpreter*& installed();
};

}  // namespace slimgrad::detail
