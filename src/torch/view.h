// A dense tensor is a storage and a way of looking at it.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimgrad::detail {

/// Whether a storage and a View say all there is to say of `tensor`: it is no subclass, and not sparse, nested,
/// quantised, meta, zero, dual or wrapped by `torch.func`.
bool is_plain(const at::Tensor& tensor);

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

class View {
 public:
  View() = default;
  explicit View(const at::Tensor& tensor);

  /// A new tensor with no history that looks at `storage` in this way.
  [[nodiscard]] at::Tensor of(c10::Storage storage) const;

  /// The same view of a storage whose first `bytes` were cut off.
  [[nodiscard]] View shifted(int64_t bytes) const;

  /// The same elements of a storage of another type.
  [[nodiscard]] View with_dtype(at::ScalarType dtype) const;

  /// Uninitialised memory of these sizes and strides.
  [[nodiscard]] at::Tensor stand_in(c10::Device device) const;

  /// The bytes of the storage from the first element up to the end of the last.
  [[nodiscard]] int64_t begin_byte() const { return offset_ * static_cast<int64_t>(c10::elementSize(dtype_)); }
  [[nodiscard]] int64_t span_bytes() const;

  [[nodiscard]] at::IntArrayRef sizes() const { return sizes_; }
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }

  bool operator==(const View&) const = default;

 private:
  at::DimVector sizes_;
  at::DimVector strides_;
  int64_t offset_ = 0;
  at::ScalarType dtype_ = at::ScalarType::Undefined;
  bool conjugate_ = false;
  bool negative_ = false;
  bool wrapped_number_ = false;  // a Python scalar, which takes less part in type promotion than a tensor
};

c10::Storage allocate_storage(int64_t bytes, c10::Device device);

/// Host memory from outside PyTorch's allocator, for the library's own records. No meter counts it.
c10::Storage allocate_record_storage(int64_t bytes);

/// The tensor that `tensor` is a view of, or else itself.
inline at::Tensor base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

/// A copy of `bytes` bytes of `storage` from `begin` on, which only reads the original.
c10::Storage copy_storage(const c10::Storage& storage, int64_t begin, int64_t bytes);

/// The whole of `storage` as a 1-D tensor.
at::Tensor flat_view(c10::Storage storage, at::ScalarType dtype);

/// False if its storage has been shrunk under it, as FSDP does to free a weight.
bool is_readable(const at::Tensor& tensor);

inline int64_t bytes_of(const c10::Storage& storage) {
  return static_cast<int64_t>(storage.nbytes());
}

inline int64_t bytes_of(const at::Tensor& tensor) {
  return tensor.numel() * tensor.element_size();
}

/// Whether two plain tensors look at the same memory in the same way.
inline bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.is_alias_of(b) && View(a) == View(b);
}

/// The identity of a tensor, which its views don't share.
inline c10::TensorImpl* identity_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl();
}

/// Whether it stands for a Python or C++ number that was passed to an operator.
inline bool is_wrapped_number(const at::Tensor& tensor) {
  return identity_of(tensor)->is_wrapped_number();
}

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline c10::StorageImpl* storage_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

/// Also of a storage that has died, whose address the weak reference keeps from being reused.
inline c10::StorageImpl* storage_of(const WeakStorage& storage) {
  return storage._unsafe_get_target();
}

/// The identity of a tensor's memory. It is never the address of the data, which is reused.
inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

}  // namespace slimgrad::detail
