// Note [Telling that two runs agree]
// A tensor's fingerprint is a hash of how it came about: the operator, its scalar arguments, the state of its generator
// and the fingerprints of its tensor arguments, back to the tensors that the run didn't make, whose contents are
// hashed. A tensor of the second run stands in for one of the first only if their fingerprints are equal.
//
// Hashing the saved tensors themselves would read every activation twice more, and would reject kernels that don't
// repeat their rounding or that leave padding uninitialised. Comparing the sequence of operators would reject a table
// that is cached on first use, and whatever is logged in only one of the runs.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace slimgrad::detail {

using Fingerprint = uint64_t;

Fingerprint mix(Fingerprint seed, uint64_t value);
Fingerprint fingerprint_of_bytes(std::string_view bytes);
Fingerprint fingerprint_of_shape(const at::Tensor& tensor);

/// Of a value that is neither a tensor nor a list.
Fingerprint fingerprint_of_scalar(const c10::IValue& value);

/// Equal for tensors that share memory, for as long as one of them lives.
const void* memory_id(const at::Tensor& tensor);

/// Whether the storage of `tensor` has been shrunk from under it, as FSDP does to weights.
bool is_freed(const at::Tensor& tensor);

/// The fingerprints of the tensors that one run has met. It keeps none of them alive.
class Fingerprints {
 public:
  /// What an operator does with an argument.
  enum class Use { kShapeOnly, kMayRead, kReads };

  /// `first_run` knows what the first run made and left behind, and must outlive this.
  explicit Fingerprints(const Fingerprints* first_run = nullptr) : first_run_(first_run) {}

  Fingerprint of(const at::Tensor& tensor, Use use);

  void add_input(const at::Tensor& tensor);
  void add_detached(const at::Tensor& tensor);
  void add_write(const at::Tensor& tensor, Fingerprint call);

  /// A `blank` result is uninitialised. Results that share memory with a known tensor are left as they are.
  void add_result(const at::Tensor& tensor, Fingerprint fingerprint, bool blank);

  [[nodiscard]] bool knows(const at::Tensor& tensor) const { return memories_.contains(memory_id(tensor)); }

  /// Whether the run has met `tensor`, which is no input, without having made it.
  [[nodiscard]] bool is_captured(const at::Tensor& tensor) const;

  /// Whether an operator of the run has taken the memory of `tensor`, other than to overwrite it.
  [[nodiscard]] bool was_read(const at::Tensor& tensor) const;

  /// Those of the storages met that still live.
  [[nodiscard]] std::vector<c10::Storage> storages() const;

  void forget_dead();

 private:
  enum class Origin { kCaptured, kInput, kLeftByFirstRun, kBlank, kMade };

  struct Memory {
    // One of the two is set. Neither holds any data, but it keeps the address from being reused.
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensor;
    Origin origin = Origin::kCaptured;
    Fingerprint history = 0;                                // the calls that made and wrote it
    std::unordered_map<Fingerprint, Fingerprint> contents;  // by layout, where the run didn't make it
    uint32_t version = 0;                                   // when it was last read
    bool read = false;
    bool detached = false;
  };

  Memory& memory_of(const at::Tensor& tensor);
  static Fingerprint of_source(const at::Tensor& tensor, Memory& memory);

  const Fingerprints* first_run_;
  std::unordered_map<const void*, Memory> memories_;
};

}  // namespace slimgrad::detail
