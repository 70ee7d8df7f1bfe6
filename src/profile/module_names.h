// Module names for a C++ model, whose modules neither know their names nor announce their calls.
#pragma once

#include <slimgrad/profile.h>

#include <unordered_map>

#include "torch/intercept.h"

namespace slimgrad::detail {

/// While it lives, it labels each of this thread's operators with the module whose weights or buffers were used last.
/// So a layer without any counts with the one before it. The program's own labels take precedence.
class ModuleNamer final : private Interceptor {
 public:
  explicit ModuleNamer(const torch::nn::Module& model);

 private:
  void intercept(const OperatorCall& call) override;

  std::unordered_map<const c10::StorageImpl*, std::string> owners_;
  const std::string* latest_ = nullptr;
  InterceptGuard guard_{static_cast<Interceptor&>(*this)};
};

}  // namespace slimgrad::detail
