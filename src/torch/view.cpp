#include "torch/view.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/autograd/variable.h>

#include "torch/kernel_state.h"

namespace slimgrad::detail {
namespace {

at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
}

// Asking the tensor is slow, and only one with tangents of its own or a view can be dual.
bool is_dual(const at::Tensor& tensor) {
  const auto* const meta = static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  return meta != nullptr && (meta->fw_grad_ || meta->is_view_) && tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr auto kOrdinary = c10::autocast_dispatch_keyset |
                             c10::DispatchKeySet(c10::DispatchKeySet::RAW, c10::full_backend_mask) |
                             c10::DispatchKeySet({Key::Dense, Key::AutogradFunctionality, Key::ADInplaceOrView,
                                                  Key::Conjugate, Key::Negative});
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return (impl.key_set().raw_repr() & ~kOrdinary.raw_repr()) == 0 && impl.has_storage() && !impl.is_meta() &&
         !impl.has_symbolic_sizes_strides() && !is_dual(tensor);
}

View::View(const at::Tensor& tensor)
    : sizes_(tensor.sizes()),
      strides_(tensor.strides()),
      offset_(tensor.storage_offset()),
      dtype_(tensor.scalar_type()),
      conjugate_(tensor.is_conj()),
      negative_(tensor.is_neg()),
      wrapped_number_(tensor.unsafeGetTensorImpl()->is_wrapped_number()) {}

at::Tensor View::of(c10::Storage storage) const {
  at::Tensor tensor = tensor_over(std::move(storage), dtype_);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(at::IntArrayRef(sizes_), at::IntArrayRef(strides_), offset_);
  impl._set_conj(conjugate_);
  impl._set_neg(negative_);
  if (wrapped_number_) impl.set_wrapped_number(true);
  return tensor;
}

View View::shifted(int64_t bytes) const {
  View result = *this;
  result.offset_ -= bytes / static_cast<int64_t>(c10::elementSize(dtype_));
  return result;
}

View View::with_dtype(at::ScalarType dtype) const {
  View result = *this;
  result.dtype_ = dtype;
  result.conjugate_ = result.negative_ = false;
  return result;
}

at::Tensor View::stand_in(c10::Device device) const {
  return shifted(begin_byte()).of(allocate_storage(span_bytes(), device));
}

int64_t View::span_bytes() const {
  int64_t elements = 1;
  for (size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] == 0) return 0;
    elements += (sizes_[dim] - 1) * strides_[dim];
  }
  return elements * static_cast<int64_t>(c10::elementSize(dtype_));
}

c10::Storage allocate_storage(int64_t bytes, c10::Device device) {
  const OwnOperatorsGuard own;
  return at::empty({bytes}, at::TensorOptions(at::kByte).device(device)).storage();
}

c10::Storage allocate_record_storage(int64_t bytes) {
  void* const data = c10::alloc_cpu(bytes);
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
          at::DataPtr(data, data, c10::free_cpu, at::kCPU)};
}

c10::Storage copy_storage(const c10::Storage& storage, int64_t begin, int64_t bytes) {
  const OwnOperatorsGuard own;
  return flat_view(storage, at::kByte).narrow(0, begin, bytes).clone().storage();
}

at::Tensor flat_view(c10::Storage storage, at::ScalarType dtype) {
  const int64_t count = bytes_of(storage) / static_cast<int64_t>(c10::elementSize(dtype));
  at::Tensor tensor = tensor_over(std::move(storage), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return tensor;
}

bool is_readable(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_plain(tensor) || tensor.numel() == 0) return true;
  const View view(tensor);
  return view.begin_byte() + view.span_bytes() <= bytes_of(tensor.storage());
}

}  // namespace slimgrad::detail
