// A scope's part in paging: which tensors it manages, and what it checks before a step.
#pragma once

#include <slimgrad/scope.h>

#include <functional>
#include <unordered_set>

#include "memory/limit.h"
#include "paging/births.h"

namespace slimgrad::detail {

/// Lists tensors that may be paged, as they are now. A program replaces and casts its weights, so it is asked anew for
/// each step. It may take Python's lock.
using TensorSource = std::function<std::vector<at::Tensor>()>;

/// What an optimiser's step will allocate on each device: its new state and its temporaries.
using ComingBytes = std::vector<std::pair<c10::Device, int64_t>>;

/// Owned by a scope that has a limit. Any thread may call it.
class ScopePaging {
 public:
  using Weights = std::unordered_set<const c10::TensorImpl*>;

  ScopePaging(const ScopeOptions& options, Limit& limit);

  /// A second source with the same `key` replaces the first.
  void add_source(const void* key, TensorSource source);
  /// Manages what the sources list, and holds the limit from now on if that is sure to be the CPU's.
  void manage_now();

  /// Comes before the limit's room is measured. It throws if the step is bound to run out of disk.
  void begin_step(c10::Device device);
  void end_step(c10::Device device);

  /// Whether an optimiser with these weights is this scope's to page.
  [[nodiscard]] bool pages_any(c10::ArrayRef<at::Tensor> weights);
  /// Manages `tensors`, an optimiser's weights and state, and throws if its step is bound to run out of disk. The step
  /// is to run while the result lives, which is null if there is room to spare and `is_state_listed` by a source.
  std::unique_ptr<ResultsManaged> begin_optimizer(c10::ArrayRef<at::Tensor> tensors, const ComingBytes& coming,
                                                  bool is_state_listed);

  /// Null without a place.
  [[nodiscard]] std::unique_ptr<ResultsManaged> manage_results() const;

  [[nodiscard]] Place& place() const { return *place_; }
  void add_statistics(ScopeStats& stats) const;

  /// Of the step that began last. They are names, and may have died since.
  [[nodiscard]] Weights weights_with_paged_gradients();

 private:
  [[nodiscard]] bool has_place_for(c10::Device device) const;
  std::vector<at::Tensor> list_tensors();
  std::vector<at::Tensor> manage(c10::ArrayRef<at::Tensor> tensors, c10::Device device);
  void copy_checkpoints(c10::ArrayRef<at::Tensor> tensors);
  int64_t prepare(c10::Device device, int64_t coming_bytes);

  Limit& limit_;
  const std::shared_ptr<Place> place_;
  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<TensorSource>> sources_;
  std::vector<c10::Device> devices_;  // where it has managed anything
  Weights trained_;
  std::unique_ptr<OperandWatch> gradients_;
};

}  // namespace slimgrad::detail
