// An ordinary tensor that a deferred one is computed from, as it was at that time.
#pragma once

#include <mutex>

#include "replay/checksum.h"
#include "tiles/expression.h"
#include "torch/write_watch.h"

namespace slimgrad::detail::tiles {

/// It is copied before it is written. A weight may be too large for that, and the optimiser writes it while most loops
/// still hold the last output. Such a weight gets a checksum instead, and reading it after a change is an error.
class HeldInput final : public WriteListener, public std::enable_shared_from_this<HeldInput> {
 public:
  static std::shared_ptr<HeldInput> hold(const at::Tensor& tensor, int64_t most_copied_bytes);
  ~HeldInput() override;

  [[nodiscard]] const ExpressionPtr& expression() const { return expression_; }
  [[nodiscard]] const GraphEdge& edge() const { return edge_; }

  /// With the contents and the history that it had.
  at::Tensor tensor();

  void before_write(const c10::Storage& storage) override;

 private:
  HeldInput(const at::Tensor& tensor, int64_t most_copied_bytes);
  void watch();

  const ExpressionPtr expression_;
  const GraphEdge edge_;
  const int64_t most_copied_bytes_;
  const WeakTensor original_;
  std::recursive_mutex mutex_;
  at::Tensor contents_;
  std::optional<Checksum> before_write_;
};

using HeldInputs = std::vector<std::shared_ptr<HeldInput>>;

}  // namespace slimgrad::detail::tiles
