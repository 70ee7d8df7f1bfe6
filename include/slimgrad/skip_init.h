// Building a module without initialising its weights, for when they are about to be loaded.
#pragma once

#include <memory>

namespace slimgrad {

/// While it lives, this thread skips the in-place fills (`uniform_`, `normal_`, `fill_`, `zero_` and the like) of
/// leaves that require a gradient, and of views of them. Those tensors keep whatever their memory held. Factories,
/// buffers and copies into a weight are as usual. Guards nest, and each must end on the thread that made it.
class [[nodiscard]] SkipInit {
 public:
  SkipInit();
  ~SkipInit();
  SkipInit(const SkipInit&) = delete;
  SkipInit& operator=(const SkipInit&) = delete;

 private:
  class FillSkipper;
  std::unique_ptr<FillSkipper> skipper_;
};

}  // namespace slimgrad
