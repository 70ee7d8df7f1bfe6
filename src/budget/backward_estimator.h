// What backward will hold besides saved tensors, estimated from the autograd graph before it has ever run.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "budget/node_probe.h"
#include "plan/trace.h"
#include "rules/node_rules.h"
#include "rules/op_rule.h"
#include "torch/graph.h"
#include "torch/view.h"

namespace slimgrad::detail {

/// Owned by a Step.
class BackwardEstimator {
 public:
  /// Gradients and temporaries, just before an operator's backward, at its peak, and at the peak that follows once its
  /// saved tensors have been freed.
  struct Bytes {
    int64_t waiting = 0;
    int64_t peak = 0;
    int64_t after = 0;
    int64_t unmade = 0;  ///< Of the gradients that become a `.grad`, those that don't exist yet.
  };

  struct Estimate {
    /// A node of no operator (a view, a custom function, the accumulation into a weight) counts towards the operator
    /// whose backward comes before it.
    std::vector<Bytes> by_op;
    /// Of the leaves' gradients that are added to a `.grad` as soon as they are made. A second use of those leaves
    /// would make them wait.
    int64_t accumulated_bytes = 0;
    /// The single numbers that need a gradient and that nothing is computed from.
    int64_t loss_count = 0;
    /// With several of those, by operator: whether only the earliest is computed from it.
    std::vector<bool> is_of_first_loss_alone;
  };

  /// Tells the leaves by which a backward differentiates. If it is null or selects none, that is all of them.
  using LeafFilter = std::function<bool(const at::Tensor& leaf)>;

  /// These weights' gradients count only while they are made or added to. See Note [Paging on demand].
  void leave_out_gradients_of(std::unordered_set<const c10::TensorImpl*> weights) { paged_weights_.merge(weights); }

  /// Notes the node, if any, that `op` gave to `result`. It doesn't keep the node alive.
  void add(plan::OpId op, const OpRule& rule, const at::Tensor& result, bool may_probe);

  /// Probes the node that was added last, once, unless its rule is exact or it surely takes less than `least_bytes`.
  /// Its operator's results serve as its gradients. See Note [Probing a node].
  void probe_latest(const plan::Trace& trace, int64_t least_bytes, c10::Device device,
                    c10::function_ref<bool(int64_t)> has_room);
  /// Likewise for every node. Returns whether each probe came to its end.
  bool probe_all(const plan::Trace& trace, int64_t least_bytes, c10::Device device,
                 c10::function_ref<bool(int64_t)> has_room);
  /// Likewise, once more, for the nodes that `probe_latest` had no room for. Returns whether all had room now.
  bool probe_stopped(const plan::Trace& trace, c10::Device device, c10::function_ref<bool(int64_t)> has_room);

  /// In a backward, it leaves out the nodes that this backward won't reach.
  [[nodiscard]] Estimate estimate(const plan::Trace& trace, Caution caution, const LeafFilter& filter) const;

  /// Of the latest result that needs a gradient: its size, or 0 if it is a single number, as a loss is.
  [[nodiscard]] int64_t open_result_bytes() const { return open_result_bytes_; }

 private:
  struct Entry {
    plan::OpId op;
    bool may_probe;
    bool takes_any_strides;  // of its gradient, without a copy
    WeakNodePtr node;
  };

  /// Returns false if it has tried to run the node's formula, and that didn't come to its end.
  bool probe(const Entry& entry, const plan::Trace& trace, c10::ArrayRef<WeakTensor> results, int64_t least_bytes,
             c10::Device device, c10::function_ref<bool(int64_t)> has_room);
  bool probe_each(c10::ArrayRef<Entry> entries, const plan::Trace& trace, int64_t least_bytes, c10::Device device,
                  c10::function_ref<bool(int64_t)> has_room);

  GraphMark start_;
  std::vector<Entry> nodes_;
  c10::SmallVector<WeakTensor, 2> latest_results_;  // of the last of those, until it has had its probe
  std::vector<Entry> stopped_;
  std::unordered_map<size_t, std::optional<NodeBytes>> probed_;  // one for all nodes of a kind and of the same sizes
  std::unordered_set<const c10::TensorImpl*> paged_weights_;
  int64_t open_result_bytes_ = 0;
};

}  // namespace slimgrad::detail
