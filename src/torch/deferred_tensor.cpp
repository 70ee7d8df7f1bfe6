#include "torch/deferred_tensor.h"

#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/library.h>

#include "torch/autograd_state.h"
#include "torch/forward_state.h"
#include "torch/graph.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {
namespace {

// PyTorch gives this key no kernels. It is meant for tensors that wrap others.
constexpr auto kDeferredKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

std::atomic<bool (*)(const OperatorCall&)> deferred_handler = nullptr;

// The profiler notes the address of every argument that has a storage, and must not change what it measures.
bool profiler_records_shapes() {
  return torch::profiler::impl::profilerEnabled() && torch::profiler::impl::getProfilerConfig().report_input_shapes;
}

class DeferredImpl final : public c10::TensorImpl {
 public:
  DeferredImpl(const at::Tensor& like, std::shared_ptr<DeferredContents> contents)
      : TensorImpl(c10::DispatchKeySet({like.options().computeDispatchKey(), kDeferredKey}), like.dtype(),
                   like.device()),
        contents_(std::move(contents)) {
    set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    release_storage_and_set_meta_custom_data_ptr_error_msg_(
        "slimgrad: this tensor is computed in tiles, and while a profiler records shapes, a pointer to it can't be "
        "taken. Call slimgrad.keep on it first.");
    storage_access_should_throw_ = false;
  }

  [[nodiscard]] const std::shared_ptr<DeferredContents>& contents() const { return contents_; }

  void take_memory(const c10::Storage& storage) {
    storage_ = storage;
    key_set_ = key_set_.remove(kDeferredKey);
    contents_ = nullptr;
  }

  bool has_storage() const override {
    if (contents_ && !profiler_records_shapes()) make_whole();
    return !contents_;
  }

  const c10::Storage& storage() const override {
    make_whole();
    return storage_;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& counter,
                                                         bool may_change) const override {
    const bool is_own_counter = &counter == &version_counter();
    make_whole();
    return TensorImpl::shallow_copy_and_detach(is_own_counter ? version_counter() : counter, may_change);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& counter,
                                                         bool may_change) const override {
    make_whole();
    return TensorImpl::shallow_copy_and_detach(std::move(counter), may_change);
  }

  void release_resources() override {
    contents_ = nullptr;
    TensorImpl::release_resources();
  }

 private:
  void make_whole() const {
    if (const auto contents = contents_) {
      contents->make_whole(at::Tensor(
          c10::intrusive_ptr<TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(const_cast<DeferredImpl*>(this))));
    }
  }

  std::shared_ptr<DeferredContents> contents_;
};

void deferred_fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (deferred_handler.load()({op, keys, *stack, nullptr})) return;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kDeferredKey), stack);
}

DeferredImpl& deferred_impl(const at::Tensor& tensor) {
  return *static_cast<DeferredImpl*>(tensor.unsafeGetTensorImpl());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&deferred_fallback>());
}

void set_deferred_handler(bool (*handler)(const OperatorCall& call)) {
  deferred_handler = handler;
}

at::Tensor make_deferred(const at::Tensor& like, std::shared_ptr<DeferredContents> contents) {
  return at::detail::make_tensor<DeferredImpl>(like, std::move(contents));
}

std::shared_ptr<DeferredContents> deferred_contents(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(kDeferredKey) ? deferred_impl(tensor).contents() : nullptr;
}

at::Tensor stand_in_without_memory(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device) {
  const size_t bytes = c10::multiply_integers(sizes) * c10::elementSize(dtype);
  at::Tensor tensor = flat_view(c10::Storage({}, bytes, at::DataPtr(nullptr, device)), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

void copy_view_relation(const at::Tensor& view, const at::Tensor& parent, const at::Tensor& like) {
  namespace autograd = torch::autograd;
  if (parent.is_inference()) return;
  c10::TensorImpl* const impl = view.unsafeGetTensorImpl();
  impl->set_version_counter(parent.unsafeGetTensorImpl()->version_counter());
  if (!like.is_view()) return;
  autograd::CreationMeta made = autograd::impl::get_view_autograd_meta(like)->get_creation_meta();
  if (parent.is_view()) {
    made = autograd::propagate_creation_meta(autograd::impl::get_view_autograd_meta(parent)->get_creation_meta(), made);
  }
  impl->set_autograd_meta(std::make_unique<autograd::DifferentiableViewMeta>(
      impl, autograd::ViewInfo(base_of(parent), nullptr, nullptr), std::nullopt, /*shared_view_info=*/true, made));
  if (like.grad_fn()) set_gradient_edge(view, gradient_edge_of(like));
}

void give_memory(const at::Tensor& tensor, c10::ArrayRef<at::Tensor> views, const at::Tensor& whole) {
  const auto give = [&](const at::Tensor& member) {
    deferred_impl(member).take_memory(whole.storage());
    if (member.is_inference() || whole.is_inference()) return;
    // A view's history is up to date for as long as the version is the one that it has noted.
    auto* const view = torch::autograd::impl::get_view_autograd_meta(member);
    if (view != nullptr && view->has_bw_view()) {
      view->set_attr_version(view->get_attr_version() - member._version() + whole._version());
    }
    deferred_impl(member).set_version_counter(whole.unsafeGetTensorImpl()->version_counter());
  };
  give(tensor);
  std::ranges::for_each(views, give);
}

bool may_be_written_in_place(const at::Tensor& tensor) {
  return !tensor.is_view() || !c10::GradMode::is_enabled() ||
         torch::autograd::impl::get_view_autograd_meta(tensor)->get_creation_meta() == torch::autograd::CreationMeta::DEFAULT;
}

void note_written(const at::Tensor& tensor, const GraphEdge& edge) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  if (edge.is_valid()) torch::autograd::impl::rebase_history(tensor, edge);
}

bool has_history(const at::Tensor& tensor, const GraphNode* node) {
  const auto* const meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta == nullptr ? node == nullptr : meta->grad_fn_.get() == node && !meta->requires_grad_;
}

bool is_ordinary_forward() {
  constexpr auto kOrdinary = c10::default_included_set | c10::DispatchKeySet(kInterceptKey);
  return (c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & ~kOrdinary.raw_repr()) == 0 &&
         saved_tensor_hooks_allowed() && !has_saved_tensor_hook() && !is_in_backward() && !has_dual_level();
}

OrdinaryForwardGuard::OrdinaryForwardGuard(bool grad_mode)
    : autograd_before_(c10::AutogradState::get_tls_state()),
      keys_(is_intercepting() ? c10::default_included_set | c10::DispatchKeySet(kInterceptKey)
                              : c10::default_included_set,
            c10::default_excluded_set) {
  c10::AutogradState::get_tls_state().set_inference_mode(false);
  c10::AutogradState::get_tls_state().set_grad_mode(grad_mode);
}

OrdinaryForwardGuard::~OrdinaryForwardGuard() {
  c10::AutogradState::set_tls_state(autograd_before_);
}

}  // namespace slimgrad::detail
