// Whether a convolution on an accelerator gives the same bits on the thread that would replay it.
//
// Note [Tuned kernels]
// PyTorch remembers cuDNN's algorithm for each shape separately in each thread. With `cudnn.benchmark` a thread picks
// one by timing, and keeps it after the flag is turned off. Replays run on autograd's thread for the device, which may
// have picked another. So the first call with some shapes runs on that thread too, and is replayable only if the two
// results are equal. That also moves the search for an algorithm, with its large workspace, out of backward.
#pragma once

#include "replay/checksum.h"
#include "rules/op_rule.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {

/// Around one call of a convolution.
class TunedCall {
 public:
  /// Comes before the call, so that the two results needn't be in memory together.
  TunedCall(const c10::OperatorHandle& op, Arguments arguments, c10::Device device,
            const std::weak_ptr<WriteListener>& trusting);

  /// Nothing if it may be replayed.
  std::string_view not_replayable_reason(const at::Tensor& result);

 private:
  size_t call_;
  std::optional<Checksum> on_backward_thread_;
};

}  // namespace slimgrad::detail
