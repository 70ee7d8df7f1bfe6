#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include <cstring>
#include <memory>
#include <utility>

#include "device.h"

namespace testdev {
namespace {

class CountingGenerator final : public c10::GeneratorImpl {
 public:
  CountingGenerator() : GeneratorImpl({kType, 0}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kType; }

  void set_current_seed(uint64_t seed) override { set({.seed = seed}); }
  uint64_t current_seed() const override { return state_->seed; }
  void set_offset(uint64_t offset) override { set({state_->seed, offset}); }
  uint64_t get_offset() const override { return state_->offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_->seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "RNG state is wrong size");
    set(*static_cast<const State*>(state.data()));
  }

  // As on CUDA, it shares the seed and the offset, and not the flag for RNNs.
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto shared = c10::make_intrusive<CountingGenerator>();
    shared->state_ = state_;
    return shared;
  }

  uint64_t advance() { return state_->offset += 4; }
  bool take_rnn_reseed() { return std::exchange(reseeds_rnn_, false); }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), state_.get(), sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  CountingGenerator* clone_impl() const override {
    auto* const copy = new CountingGenerator;
    *copy->state_ = *state_;
    return copy;
  }

  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  void set(const State& state) {
    *state_ = state;
    reseeds_rnn_ = true;
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
  bool reseeds_rnn_ = false;
};

}  // namespace

const at::Generator& default_generator() {
  static const auto* const generator = new at::Generator(new_generator());
  return *generator;
}

at::Generator new_generator() {
  return at::make_generator<CountingGenerator>();
}

at::Generator draw_from(const std::optional<at::Generator>& generator) {
  auto* const source = at::get_generator_or_default<CountingGenerator>(generator, default_generator());
  const std::scoped_lock lock(source->mutex_);
  return at::detail::createCPUGenerator(c10::get_hash(source->current_seed(), source->advance()));
}

bool take_rnn_reseed() {
  return default_generator().get<CountingGenerator>()->take_rnn_reseed();
}

}  // namespace testdev
