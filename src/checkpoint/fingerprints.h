// Note [Telling that two runs agree]
// A tensor's fingerprint is a hash of how it was computed: the operator, its scalar arguments, the state of its
// generator and the fingerprints of its tensor arguments. Where that history says too little, a checksum of every
// element is added. That is so for sources, which are the tensors that the run didn't compute, and for opaque tensors,
// which code outside PyTorch's own kernels has written. A tensor of the second run stands in for one of the first only
// if their fingerprints are equal.
//
// A checksum of every saved tensor would be simpler. But it would read every activation twice more, and would reject
// PyTorch's kernels that sum with atomics or leave padding uninitialised. Comparing the two sequences of operators
// would reject a table that is cached on first use, and whatever is logged in only one of the runs.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "checkpoint/checksum_graph.h"
#include "torch/view.h"

namespace slimgrad::detail {

struct Fingerprint {
  uint64_t hash = 0;
  ChecksumGraph::NodeId on_device = ChecksumGraph::kNone;  ///< The checksums that `hash` can't include.
};

uint64_t hash_of_shape(const at::Tensor& tensor);

/// Of a value that is neither a tensor nor a list.
uint64_t hash_of_scalar(const c10::IValue& value);

/// Of a plain tensor's elements in memory order, without the gaps between them. Nothing for any other tensor, or while
/// a CUDA graph is being captured.
std::optional<Checksum> checksum_of_elements(const at::Tensor& tensor);

/// The fingerprints of the tensors that one run has met. It keeps none of them alive.
class Fingerprints {
 public:
  /// For a first run. With `inputs_come_back_as_copies`, saved-tensor hooks will pack its inputs.
  explicit Fingerprints(bool inputs_come_back_as_copies) : inputs_come_back_as_copies_(inputs_come_back_as_copies) {}

  /// For a second run. The result must not outlive this.
  [[nodiscard]] Fingerprints for_second_run() const;

  /// Where the elements don't matter. It still notes that the run has met the tensor, and perhaps read it.
  Fingerprint of_shape(const at::Tensor& tensor, bool is_read);

  /// Without `checks_opaque`, an opaque tensor is known by its history alone: a collective may still be filling it.
  Fingerprint of(const at::Tensor& tensor, bool checks_opaque);

  /// A checksum alone, of a tensor that the run needn't have met.
  Fingerprint of_elements(const at::Tensor& tensor) { return of_checksum(checksum_of_elements(tensor)); }

  Fingerprint combine(Fingerprint first, Fingerprint second);
  [[nodiscard]] const ChecksumGraph& device_checksums() const { return device_checksums_; }

  void add_input(const at::Tensor& tensor);
  void add_detached(const at::Tensor& tensor);
  void add_write(const at::Tensor& tensor, Fingerprint call);
  /// Makes the tensor opaque.
  void add_unseen_write(const at::Tensor& tensor);
  /// A result that shares memory with a known tensor is left as it is.
  void add_result(const at::Tensor& tensor, Fingerprint fingerprint);

  /// A lazy layer allocates and initialises its weights in the first run, and the second finds them ready. So memory
  /// that `add_lazy` has named counts as captured from the moment that `end_lazy_initialization` is called for it.
  void add_lazy(const at::Tensor& data);
  void end_lazy_initialization(const at::Tensor& tensor);

  /// Whether the tensor is known by its history: this run computed it, or the first did and left it unchanged.
  bool has_history(const at::Tensor& tensor);

  [[nodiscard]] bool knows(const at::Tensor& tensor) const;

  /// Whether the run has met `tensor`, which is no input, without having computed it.
  [[nodiscard]] bool is_captured(const at::Tensor& tensor) const;

  /// Whether an operator of the run has taken the memory of `tensor`, other than to overwrite it.
  [[nodiscard]] bool was_read(const at::Tensor& tensor) const;

  /// The storages that the run has met and that are still alive.
  [[nodiscard]] std::vector<c10::Storage> storages() const;

  /// Forgets the tensors that have died, and takes checksums of those that the second run may find in a cache.
  void end_first_run(bool takes_checksums);

 private:
  enum class Origin { kCaptured, kInput, kLeftByFirstRun, kComputed };

  struct Memory {
    // One of the two is set. Neither holds any data, but it keeps the address from being reused.
    std::optional<WeakStorage> storage;
    std::optional<WeakTensor> tensor;
    Origin origin = Origin::kCaptured;
    Fingerprint history;                                 // the calls that computed and wrote it
    std::unordered_map<uint64_t, Fingerprint> contents;  // by layout, since the last write
    std::optional<Checksum> as_left;                     // when the first run ended
    uint32_t version = 0;                                // when it was last read
    bool has_plain_storage = false;
    bool is_read = false;
    bool is_detached = false;
    bool is_opaque = false;
    bool is_lazy = false;
  };

  Memory& memory_of(const at::Tensor& tensor);
  Fingerprint of_source(const at::Tensor& tensor, Memory& memory);
  Fingerprint of_contents(const at::Tensor& tensor, Memory& memory);
  Fingerprint of_checksum(const std::optional<Checksum>& checksum);

  bool inputs_come_back_as_copies_;
  const Fingerprints* first_run_ = nullptr;
  std::unordered_map<const void*, Memory> memories_;
  ChecksumGraph device_checksums_;  // a second run's begins as a copy of the first's
};

}  // namespace slimgrad::detail
