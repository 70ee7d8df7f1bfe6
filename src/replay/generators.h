// Drawing the same random numbers twice, without touching a generator that other threads may be using.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/ivalue.h>

#include <mutex>

namespace slimgrad::detail {

/// The generator that a call with these arguments draws from: the one among them, or else its device's default.
at::Generator generator_of_call(c10::ArrayRef<c10::IValue> arguments);

/// A copy of the generator's state, taken under its lock.
at::Generator snapshot_of(at::Generator generator);

/// Puts `generator` in the state of `snapshot`, under its lock.
void restore_generator(at::Generator generator, const at::Generator& snapshot);

/// Equal for generators that will draw the same numbers.
uint64_t hash_of_state(const at::Generator& generator);

/// Makes a random operator draw from a private generator that starts where the real one stands, and moves the real one
/// on afterwards. The real one is locked meanwhile, so another thread can't come between noting the state and drawing.
class PrivateDraw {
 public:
  /// Replaces `argument`, the operator's own, which is `real` or None.
  PrivateDraw(at::Generator real, c10::IValue& argument);
  ~PrivateDraw();
  PrivateDraw(const PrivateDraw&) = delete;
  PrivateDraw& operator=(const PrivateDraw&) = delete;

  /// A generator in the state before the draw.
  [[nodiscard]] const at::Generator& start() const { return start_; }

 private:
  at::Generator real_;
  std::unique_lock<std::mutex> lock_;
  at::Generator start_;
  at::Generator private_;
};

}  // namespace slimgrad::detail
