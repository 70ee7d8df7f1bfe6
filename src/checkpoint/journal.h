#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "torch/graph.h"

namespace slimgrad::detail {

/// The state in which a run found the things that it changed. Each `record` comes before the change; the earliest wins.
class Journal {
 public:
  void record_generator(const at::Generator& generator);
  void record_version(const at::Tensor& tensor);
  void record_contents(const at::Tensor& tensor);

  /// Keeps the tensor's graph alive, so it is only for a journal that no graph owns.
  void record_history(const at::Tensor& tensor);

  /// For a storage that is about to be shrunk.
  void record_allocation(const c10::Storage& storage);

  [[nodiscard]] bool has_tensors() const { return !versions_.empty(); }

  /// Drops the contents of tensors that were freed or that nobody else holds.
  void forget_dead();

  /// Each puts back what was recorded, after recording in `redo` what it replaces.
  void rewind_generators(Journal* redo) const;
  void rewind_tensors(Journal* redo) const;

 private:
  struct Contents {
    at::Tensor target;  // an alias with a version counter of its own
    at::Tensor before;
  };

  std::vector<std::pair<at::Generator, at::Generator>> generators_;  // each with a clone
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
  std::vector<Contents> contents_;
  std::vector<std::pair<at::Tensor, GraphEdge>> histories_;
  std::vector<std::pair<c10::Storage, c10::Storage>> allocations_;  // each with a copy
};

/// A copy of the generator's state, taken under its lock.
at::Generator snapshot_of(at::Generator generator);

}  // namespace slimgrad::detail
