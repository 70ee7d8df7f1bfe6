// What the formulas of autograd's nodes do with memory. The estimate of a first backward is made from it.
#pragma once

#include "torch/node.h"

namespace slimgrad::detail {

struct NodeRule {
  enum class Result {
    kNew,
    kBroadcast,   ///< New, and a broadcast factor's gradient has the full size before it is summed.
    kConvolved,   ///< New, by way of layouts that are oneDNN's own.
    kSame,        ///< It passes its gradient on.
    kSameAndNew,  ///< Likewise to its first input, and the others get new ones.
    kReshaped,    ///< Likewise, but it copies a gradient that isn't contiguous.
    kPermuted,
    kPart,  ///< Views of parts of its gradient, or a view that expands it.
  };

  Result result = Result::kNew;
  /// Its temporaries, as multiples of the gradients that come in, of those that go out, and of forward's workspace.
  int incoming = 0;
  int outgoing = 0;
  int workspaces = 0;
  /// It depends on more than sizes, so where it matters the node is measured: see Note [Probing a node].
  bool is_rough = false;
  /// So it takes a workspace where forward did. In 16 bits on the CPU, it may take one although forward didn't.
  bool shares_forward_kernels = false;
  /// The integers and masks that it saves select positions, so zeros can stand in for them in a probe. A mask of ones
  /// would make CUDA's `masked_scatter` fail an assertion on the device.
  bool saves_positions = false;
  /// Further temporaries, which are no multiple of anything above.
  int64_t bytes = 0;
  /// Above 1, each result is a view of a tensor that is so many times as large.
  int base_factor = 1;

  [[nodiscard]] bool is_exact() const {
    return !is_rough && result != Result::kConvolved && incoming + outgoing + workspaces == 0;
  }
};

/// A node of ours whose memory doesn't follow from its kind.
class SelfDescribedNode {
 public:
  struct Memory {
    NodeRule::Result result;
    /// Its later edges get a gradient only where a hook or the like asks for one.
    size_t gradient_count;
    /// Beside its results. It is negative where those were made in forward.
    int64_t temporary_bytes;
  };

  virtual ~SelfDescribedNode() = default;
  [[nodiscard]] virtual Memory memory() const = 0;
};

/// What a node without a row is assumed to take: no temporaries, as much as most formulas, or as much as nearly all.
enum class Caution { kNone, kUsual, kHigh };

NodeRule rule_of(const GraphNode& node, Caution caution);

/// How many times its own size a new gradient on this outgoing edge keeps alive.
int base_factor_of(const GraphNode& node, const NodeRule& rule, size_t index);

/// Of the gradient that `node` takes. Some of the CPU's kernels then work on a copy in float32.
bool has_16_bits_on_cpu(const GraphNode& node);

/// The temporaries of a convolution's backward, which makes `new_bytes` of gradients from `incoming_bytes`.
int64_t convolution_backward_bytes(const GraphNode& node, int64_t incoming_bytes, int64_t new_bytes,
                                   int64_t forward_workspace_bytes, bool cautious);

}  // namespace slimgrad::detail
