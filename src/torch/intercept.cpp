#include "torch/intercept.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <atomic>

namespace slimgrad::detail {

/// One of a thread's interceptors. Only that thread changes its list, so a guard merely marks its link as removed.
struct InterceptorLink {
  std::shared_ptr<Interceptor> interceptor;
  std::shared_ptr<InterceptorLink> outer;
  std::atomic<bool> is_removed = false;
};

namespace {

// Threads that inherit the key (autograd's, at::launch's) have no interceptors, so their calls pass through.
thread_local std::shared_ptr<InterceptorLink> innermost_link;

void unlink_removed_interceptors() {
  if (!innermost_link || !innermost_link->is_removed) return;
  while (innermost_link && innermost_link->is_removed) innermost_link = std::shared_ptr(innermost_link->outer);
  c10::impl::tls_set_dispatch_key_included(kInterceptKey, innermost_link != nullptr);
}

void intercept_fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  unlink_removed_interceptors();
  const std::shared_ptr<InterceptorLink> links = innermost_link;  // the operator may run code that ends a guard
  OperatorCall{op, keys, *stack, links.get()}.proceed();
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

bool OperatorCall::decomposes() const {
  if (awaits_autocast()) return true;
  const auto backend = c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys.highestBackendKey());
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(backend) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

bool OperatorCall::announces_assignment() const {
  return op.operator_name().name == "aten::_has_compatible_shallow_copy_type";
}

bool OperatorCall::ends_sharded_block() const {
  if (!op.operator_name().name.starts_with("profiler::_record_function_enter")) return false;
  const std::string& note = arguments()[0].toStringRef();
  return note.starts_with("FSDP::post_forward") || note == "FullyShardedDataParallel._post_forward";
}

void OperatorCall::proceed() const {
  for (const InterceptorLink* link = next_interceptor; link != nullptr; link = link->outer.get()) {
    if (!link->is_removed) return link->interceptor->intercept({op, keys, stack, link->outer.get()});
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kInterceptKey), &stack);
}

void OperatorCall::proceed_unseen() const {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kInterceptKey);
  proceed();
}

bool is_intercepting() {
  return c10::impl::tls_is_dispatch_key_included(kInterceptKey) &&
         !c10::impl::tls_is_dispatch_key_excluded(kInterceptKey);
}

InterceptGuard::InterceptGuard(std::shared_ptr<Interceptor> interceptor) : link_(std::make_shared<InterceptorLink>()) {
  unlink_removed_interceptors();
  link_->interceptor = std::move(interceptor);
  link_->outer = std::exchange(innermost_link, link_);
  c10::impl::tls_set_dispatch_key_included(kInterceptKey, true);
}

InterceptGuard::~InterceptGuard() {
  link_->is_removed = true;
  unlink_removed_interceptors();
}

}  // namespace slimgrad::detail
