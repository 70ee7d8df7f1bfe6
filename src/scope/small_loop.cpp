#include "scope/small_loop.h"

#include <slimgrad/bytes.h>

#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kMostBytesOfSmallTensor = 128_KiB;
constexpr int kUsesOfWeightInLoop = 16;

}  // namespace

bool SmallLoop::has_large(Arguments results) {
  bool found = false;
  for_each_tensor(results, [&](const at::Tensor& result) {
    found = found || (is_plain(result) && bytes_of(result) > kMostBytesOfSmallTensor);
  });
  return found;
}

void SmallLoop::add(const OpRule& rule, Arguments arguments, Arguments results) {
  if (has_large(results)) return end();
  if (rule.work != Work::kProduct && rule.work != Work::kConvolution) return;
  const c10::Storage& storage = arguments[*rule.weight].toTensor().storage();
  Weight& weight = weights_.emplace(storage_of(storage), Weight{storage.getWeakStorageImpl()}).first->second;
  if (++weight.uses >= kUsesOfWeightInLoop) is_running_ = true;
}

void SmallLoop::end() {
  is_running_ = false;
  if (!weights_.empty()) weights_.clear();
}

}  // namespace slimgrad::detail
