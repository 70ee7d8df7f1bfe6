// Seeing every operator that a thread calls, above autocast and autograd.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace slimgrad::detail {

/// The dispatch key that we borrow. PyTorch gives it no kernels; only torchdistx also claims it.
inline constexpr auto kInterceptKey = c10::DispatchKey::DeferredInit;

/// An operator on its way to its kernel. The arguments lie on top of `stack`, and the results must replace them.
struct OperatorCall {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  size_t outer_interceptors;

  [[nodiscard]] c10::ArrayRef<c10::IValue> arguments() const;
  [[nodiscard]] c10::ArrayRef<c10::IValue> results() const;

  /// Assigning a tensor's `.data` is no operator, but this one comes first, with that tensor as its first argument.
  [[nodiscard]] bool announces_assignment() const;

  /// Hands the call to the next interceptor out, or to its kernel. Operators that the kernel calls are seen too.
  void proceed() const;

  /// Likewise, but nobody sees the operators that the kernel calls.
  void proceed_unseen() const;
};

class Interceptor {
 public:
  virtual ~Interceptor() = default;
  virtual void intercept(const OperatorCall& call) = 0;
};

/// While it lives, `interceptor` sees this thread's operators, before those that were installed earlier.
class InterceptGuard {
 public:
  explicit InterceptGuard(Interceptor& interceptor);
  ~InterceptGuard();
  InterceptGuard(const InterceptGuard&) = delete;
  InterceptGuard& operator=(const InterceptGuard&) = delete;

 private:
  Interceptor& interceptor_;
};

}  // namespace slimgrad::detail
