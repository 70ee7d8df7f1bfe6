// The arguments from which a checkpointed function runs again.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

/// The tensor arguments of a checkpointed call, as they were when it began.
class StoredInputs {
 public:
  explicit StoredInputs(at::TensorList tensors);

  /// During the first run, before `written` is changed in place: copies the inputs that share its memory.
  void protect(const at::Tensor& written);

  /// After the first run: hands the inputs to autograd, whose hooks (an outer checkpoint's, say) may pack them.
  void store(bool cpu_offload);

  /// After `store`: lets go of the graph that computed the inputs, unless a hook has packed them.
  void detach();

  /// The bytes of the storages that `store` left on their devices.
  [[nodiscard]] int64_t kept_bytes() const { return kept_bytes_; }

  /// The arguments for a second run, which may change in place those that the first run did.
  [[nodiscard]] std::vector<at::Tensor> load() const;

 private:
  struct Input {
    at::Tensor tensor;  // undefined while `saved` has it; autograd refuses to save an inference tensor
    VersionCheck version;
    c10::Device device;
    bool requires_grad;
    bool written = false;
    bool offloaded = false;
    bool detached = false;
    AutogradSavedVariable saved;
  };

  std::vector<Input> inputs_;
  std::vector<size_t> positions_;  // a tensor passed twice stays one: attention modules test `query is key`
  int64_t kept_bytes_ = 0;
};

}  // namespace slimgrad::detail
