#include "ops/backends.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/ones.h>

#include <array>
#include <atomic>
#include <limits>

#include "ops/operator.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail {
namespace {

// Whole numbers on any device, unless a kernel reads the NaNs that stand in for a dropped tensor.
at::Tensor trial_results(c10::Device device) {
  const auto options = at::device(device).dtype(at::kFloat);
  const at::Tensor image = at::arange(32, options).mul(13).remainder(32).view({1, 2, 4, 4});  // maxima in any corner
  const at::Tensor dropped = at::full_like(image, std::numeric_limits<float>::quiet_NaN());
  const at::Tensor ones = at::ones({2}, options);
  const at::Tensor none = at::ones({0}, options);
  const auto [maxima, indices] = at::max_pool2d_with_indices(image, {2, 2});
  const at::Tensor pooling =
      at::max_pool2d_with_indices_backward(maxima, dropped, {2, 2}, {2, 2}, {0, 0}, {1, 1}, false, indices);
  const at::Tensor norm = std::get<0>(
      at::native_batch_norm_backward(image, dropped, ones, ones, ones, none, none, false, 0, {true, false, true}));
  const at::Tensor convolution =
      std::get<0>(at::convolution_backward(image, dropped, at::ones({2, 2, 1, 1}, options), std::nullopt, {1, 1},
                                           {0, 0}, {1, 1}, false, {0, 0}, 1, {true, false, false}));
  return at::cat({indices.to(at::kFloat).flatten(), pooling.flatten(), norm.flatten(), convolution.flatten()}).cpu();
}

bool takes_log_softmax_by_rows(c10::Device device) {
  const at::Tensor logits = at::arange(24 * 1031, at::device(device).dtype(at::kFloat)).sin().view({24, 1031});
  return logits.slice(0, 8, 16).log_softmax(1).equal(logits.log_softmax(1).slice(0, 8, 16));
}

bool passes_trial(c10::Device device) {
  const auto backend = c10::computeDispatchKey(std::nullopt, at::kStrided, device);
  if (operator_named("aten::max_pool2d").hasKernelForDispatchKey(backend)) return false;
  const OwnOperatorsGuard own;
  try {
    return trial_results(device).equal(trial_results(at::kCPU)) && takes_log_softmax_by_rows(device);
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

bool has_usual_kernels(c10::Device device) {
  if (device.is_cpu() || device.is_cuda()) return true;  // a trial would wait for the device, which a capture forbids
  if (!at::isAccelerator(device.type())) return false;
  enum class Verdict { kUntried, kUsual, kOther };
  static std::array<std::atomic<Verdict>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> verdicts;
  std::atomic<Verdict>& verdict = verdicts[static_cast<size_t>(device.type())];
  if (verdict == Verdict::kUntried) verdict = passes_trial(device) ? Verdict::kUsual : Verdict::kOther;
  return verdict == Verdict::kUsual;
}

bool autocast_casts_inside_losses(c10::DeviceType device) {
  static const auto loss = c10::Dispatcher::singleton().findSchemaOrThrow("aten::nll_loss", "");
  return at::autocast::is_autocast_enabled(device) &&
         loss.hasKernelForDispatchKey(at::autocast::get_autocast_dispatch_key_from_device_type(device));
}

}  // namespace slimgrad::detail
