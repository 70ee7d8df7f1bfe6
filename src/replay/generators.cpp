#include "replay/generators.h"

#include <ATen/Context.h>

#include <array>
#include <atomic>

#include "replay/checksum.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail {
namespace {

// Setting the state of a CUDA generator also makes cuDNN's RNN dropout take a new seed, which plain PyTorch wouldn't.
// The generator that `graphsafe_get_state` gives shares the seed and the offset, and not that flag.
at::Generator without_rnn_flag(const at::Generator& generator) {
  static std::array<std::atomic<bool>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> lacks_it;
  std::atomic<bool>& is_unsupported = lacks_it[static_cast<size_t>(generator.device().type())];
  if (generator.device().is_cpu() || is_unsupported) return generator;
  try {
    return generator.graphsafe_get_state();
  } catch (const c10::NotImplementedError&) {
    is_unsupported = true;
    return generator;
  }
}

void copy_generator_state(at::Generator& to, const at::Generator& from) {
  const OwnOperatorsGuard own;
  without_rnn_flag(to).set_state(from.get_state());
}

}  // namespace

at::Generator generator_of_call(c10::ArrayRef<c10::IValue> arguments) {
  c10::Device device = c10::kCPU;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) return argument.toGenerator();
    if (argument.isDevice()) device = argument.toDevice();
    if (argument.isTensor() && argument.toTensor().defined() && device.is_cpu()) device = argument.toTensor().device();
  }
  return at::globalContext().defaultGenerator(device.is_meta() ? c10::Device(c10::kCPU) : device);
}

at::Generator snapshot_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

void restore_generator(at::Generator generator, const at::Generator& snapshot) {
  const std::scoped_lock lock(generator.mutex());
  copy_generator_state(generator, snapshot);
}

uint64_t hash_of_state(const at::Generator& generator) {
  const OwnOperatorsGuard own;
  const at::Tensor state = snapshot_of(generator).get_state();
  return hash_bytes({static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
}

PrivateDraw::PrivateDraw(at::Generator real, c10::IValue& argument)
    : real_(std::move(real)), lock_(real_.mutex()), start_(real_.clone()), private_(real_.clone()) {
  argument = private_;
}

PrivateDraw::~PrivateDraw() {
  copy_generator_state(real_, private_);
}

}  // namespace slimgrad::detail
