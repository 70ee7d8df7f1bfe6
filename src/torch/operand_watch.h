// Hearing which memory each operator reads and writes: on every thread, in backward, and inside other operators.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/operator_name.h>

#include <memory>

namespace slimgrad::detail {

struct Operand {
  const at::Tensor& tensor;
  bool is_written;
};

/// A kernel that is about to run. Views, and operators that only call others, are none.
struct Kernel {
  const c10::OperatorName& name;
  c10::ArrayRef<c10::IValue> arguments;
  c10::ArrayRef<Operand> operands;  ///< Those of its tensors that are large.
  std::optional<c10::Device> accelerator;
  bool declares_writes;  ///< It writes no operand that isn't marked.
  bool goes_on;          ///< A collective goes on after it has returned.
};

/// Any thread may call it. PyTorch only logs what an observer throws.
class OperandListener {
 public:
  virtual ~OperandListener() = default;

  /// Lives until its operator has returned.
  class Use {
   public:
    virtual ~Use() = default;
  };

  virtual std::unique_ptr<Use> before_kernel(const Kernel& kernel) = 0;

  enum class Result {
    kEmpty,   ///< It was allocated just now, and nobody has a pointer to it.
    kMade,    ///< The kernel has written it, or has given it a storage.
    kViewed,  ///< It looks at an argument's memory.
  };
  /// For each large result. `is_nested` if a kernel called the operator.
  virtual void after_operator(const at::Tensor& result, Result kind, bool is_nested) = 0;

  /// Backward has added to the gradient of `leaf`.
  virtual void after_gradient(const at::Tensor& leaf) = 0;
};

inline constexpr int64_t kLeastWatchedBytes = int64_t{128} * 1024;

/// Whether `tensor` is plain, and its storage has at least that size.
bool is_large(const at::Tensor& tensor);

/// While any lives, the listener hears of those events. A process has one listener, which is never destroyed.
class OperandWatch {
 public:
  enum class Events { kOperators, kGradients };

  OperandWatch(OperandListener& listener, Events events);
  ~OperandWatch();
  OperandWatch(const OperandWatch&) = delete;
  OperandWatch& operator=(const OperandWatch&) = delete;

 private:
  Events events_;
};

}  // namespace slimgrad::detail
