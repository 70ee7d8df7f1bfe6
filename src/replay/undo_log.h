// Undoing what a run has changed: random state, and the contents, versions and memory of tensors.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torch/graph.h"
#include "torch/view.h"

namespace slimgrad::detail {

/// The state in which a run found the things that it changed. Each `record` comes before the change; the earliest wins.
class UndoLog {
 public:
  void record_generator(const at::Generator& generator);
  void record_version(const at::Tensor& tensor);
  /// The copy is made in `memory`, if that is given.
  void record_contents(const at::Tensor& tensor, at::Tensor memory = {});
  [[nodiscard]] bool has_contents_of(const at::Tensor& tensor) const;

  /// Which memory the tensor refers to, and with which sizes. If it is later given other memory of another shape, that
  /// isn't undone: FSDP and lazy layers do so, and remember that they have.
  void record_data(const at::Tensor& tensor);

  /// Keeps the tensor's graph alive, so it is only for a log that no graph owns.
  void record_history(const at::Tensor& tensor);

  /// For a storage that is about to be shrunk.
  void record_allocation(const c10::Storage& storage);

  [[nodiscard]] bool has_tensors() const { return !versions_.empty() || !data_.empty(); }

  /// Drops what it has of tensors that were freed or that nobody else holds, and data that is still in place.
  void forget_dead();

  /// Each puts back what was recorded, after recording in `redo` what it replaces.
  void rewind_generators(UndoLog* redo) const;
  void rewind_tensors(UndoLog* redo) const;

 private:
  struct Contents {
    at::Tensor target;  // an alias with a version counter of its own
    at::Tensor before;
  };

  std::vector<std::pair<at::Generator, at::Generator>> generators_;  // each with a clone
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
  std::vector<Contents> contents_;
  std::unordered_map<const c10::TensorImpl*, std::pair<WeakTensor, at::Tensor>> data_;
  std::vector<std::pair<at::Tensor, GraphEdge>> histories_;
  std::vector<std::pair<c10::Storage, c10::Storage>> allocations_;  // each with a copy
};

}  // namespace slimgrad::detail
