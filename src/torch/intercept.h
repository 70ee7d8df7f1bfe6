// Seeing every operator that a thread calls, above autocast and autograd.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>

namespace slimgrad::detail {

/// The dispatch key that we borrow. PyTorch gives it no kernels; only torchdistx also claims it.
inline constexpr auto kInterceptKey = c10::DispatchKey::DeferredInit;

struct InterceptorLink;

/// An operator on its way to its kernel. The arguments lie on top of `stack`, and the results must replace them.
struct OperatorCall {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  const InterceptorLink* next_interceptor;

  [[nodiscard]] c10::ArrayRef<c10::IValue> arguments() const;
  [[nodiscard]] c10::ArrayRef<c10::IValue> results() const;

  /// Whether autocast has yet to cast the arguments, after which it calls the operator again.
  [[nodiscard]] bool awaits_autocast() const { return keys.has_any(c10::autocast_dispatch_keyset); }

  /// Whether the call reaches no kernel of its own, and only leads to other calls.
  [[nodiscard]] bool decomposes() const;

  /// Assigning a tensor's `.data` is no operator, but this one comes first, with that tensor as its first argument.
  [[nodiscard]] bool announces_assignment() const;

  /// Whether this is the note that FSDP leaves for the profiler when a block ends. Nothing else tells in forward that
  /// backward will free the block's weights.
  [[nodiscard]] bool ends_sharded_block() const;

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

/// While it lives, `interceptor` sees the operators of the thread that made the guard, before the interceptors that
/// were installed earlier. Python's generators end `with` blocks out of order and on other threads, so any thread may
/// destroy the guard at any time.
class InterceptGuard {
 public:
  /// `interceptor` stays alive until the thread is done with it, which may be after the guard has gone.
  explicit InterceptGuard(std::shared_ptr<Interceptor> interceptor);
  /// For an interceptor that outlives every call that it sees.
  explicit InterceptGuard(Interceptor& interceptor) : InterceptGuard({std::shared_ptr<void>(), &interceptor}) {}
  ~InterceptGuard();
  InterceptGuard(const InterceptGuard&) = delete;
  InterceptGuard& operator=(const InterceptGuard&) = delete;

 private:
  std::shared_ptr<InterceptorLink> link_;
};

/// Whether an operator that this thread calls now would come to its interceptors. Autograd's threads inherit that from
/// the thread that they work for, although they inherit no interceptor.
bool is_intercepting();

/// While it lives, neither autograd nor an interceptor sees the operators that a kernel calls.
class KernelGuard {
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  c10::impl::ExcludeDispatchKeyGuard unseen_{kInterceptKey};
};

/// While it lives, autocast leaves this thread's operators alone, on every device.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

}  // namespace slimgrad::detail
