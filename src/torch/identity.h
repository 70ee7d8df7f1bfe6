// Which tensor and which memory a handle refers to, for tensors of every kind: plain, sparse or subclassed.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch/view.h"

namespace slimgrad::detail {

/// Equal for handles of the same tensor, for as long as it lives or a weak reference to it does.
inline const c10::TensorImpl* tensor_id(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl();
}

/// Likewise for tensors that share memory.
inline const void* memory_id(const at::Tensor& tensor) {
  if (tensor.has_storage()) return storage_of(tensor);
  return tensor_id(tensor);
}

/// The count of in-place changes that a tensor shares with its views. An inference tensor's isn't `enabled()`.
inline const c10::VariableVersion& version_counter_of(const at::Tensor& tensor) {
  return tensor_id(tensor)->version_counter();
}

inline bool has_concrete_shape(const at::Tensor& tensor) {
  return !tensor.is_nested() && !tensor_id(tensor)->has_symbolic_sizes_strides();
}

/// Whether the storage of `tensor` has been shrunk below what the tensor covers, as FSDP does to weights.
inline bool is_freed(const at::Tensor& tensor) {
  if (!is_plain(tensor) || tensor.numel() == 0) return false;
  const View view(tensor);
  return bytes_of(tensor.storage()) < view.begin_byte() + view.span_bytes();
}

}  // namespace slimgrad::detail
