#include "torch/intercept.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <algorithm>
#include <vector>

namespace slimgrad::detail {
namespace {

// Threads that inherit the key (autograd's, at::launch's) have no interceptors, so their calls pass through.
thread_local std::vector<Interceptor*> thread_interceptors;

void intercept_fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  OperatorCall{op, keys, *stack, thread_interceptors.size()}.proceed();
}

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept_fallback>());
}

c10::ArrayRef<c10::IValue> OperatorCall::arguments() const {
  return torch::jit::last(stack, op.schema().arguments().size());
}

c10::ArrayRef<c10::IValue> OperatorCall::results() const {
  return torch::jit::last(stack, op.schema().returns().size());
}

bool OperatorCall::announces_assignment() const {
  return op.operator_name().name == "aten::_has_compatible_shallow_copy_type";
}

void OperatorCall::proceed() const {
  if (outer_interceptors > 0) {
    thread_interceptors[outer_interceptors - 1]->intercept({op, keys, stack, outer_interceptors - 1});
  } else {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kInterceptKey), &stack);
  }
}

void OperatorCall::proceed_unseen() const {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kInterceptKey);
  proceed();
}

InterceptGuard::InterceptGuard(Interceptor& interceptor) : interceptor_(interceptor) {
  thread_interceptors.push_back(&interceptor);
  c10::impl::tls_set_dispatch_key_included(kInterceptKey, true);
}

InterceptGuard::~InterceptGuard() {
  // Python's generators can leave `with` blocks out of order.
  const auto found = std::find(thread_interceptors.rbegin(), thread_interceptors.rend(), &interceptor_);
  if (found != thread_interceptors.rend()) thread_interceptors.erase(std::next(found).base());
  c10::impl::tls_set_dispatch_key_included(kInterceptKey, !thread_interceptors.empty());
}

}  // namespace slimgrad::detail
