// Unless it was built to use a vendor's generator, PyTorch's bernoulli_ on the CPU takes two words of its Mersenne
// Twister for each element, one call at a time, and that is most of what dropout costs. We make the same words in bulk
// and go straight to bits.
#include "kernels/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/equal.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <mutex>

#include "kernels/bits.h"
#include "kernels/cpu/loops.h"

namespace slimgrad::detail {
namespace {

// at::mt19937, four words at a time.
class BulkTwister {
 public:
  explicit BulkTwister(const at::mt19937& engine) : data_(engine.data()) {}

  [[nodiscard]] at::mt19937 engine() const {
    at::mt19937 engine;
    engine.set_data(data_);
    return engine;
  }

  void generate(uint32_t* words, int count) {
    for (int done = 0; done < count;) {
      if (data_.left_ == 1) twist();
      const int step = std::min(count - done, data_.left_ - 1);
      std::copy_n(data_.state_.data() + data_.next_, step, words + done);
      data_.next_ += step;
      data_.left_ -= step;
      done += step;
    }
    int i = 0;
    for (; i + kQuad <= count; i += kQuad) store(words + i, temper(load(words + i)));
    for (; i < count; ++i) words[i] = temper(words[i]);
  }

 private:
  using Quad = uint32_t __attribute__((vector_size(16)));
  static constexpr int kQuad = 4;
  static constexpr int kState = at::MERSENNE_STATE_N;

  static Quad load(const uint32_t* words) {
    Quad quad;
    std::memcpy(&quad, words, sizeof quad);
    return quad;
  }

  static void store(uint32_t* words, Quad quad) { std::memcpy(words, &quad, sizeof quad); }

  template <typename Words>
  static Words temper(Words y) {
    y ^= y >> 11U;
    y ^= (y << 7U) & 0x9d2c5680U;
    y ^= (y << 15U) & 0xefc60000U;
    return y ^ (y >> 18U);
  }

  // The new state follows the old one in a single sequence, in which no word depends on the 226 before it.
  void twist() {
    std::array<uint32_t, size_t{2} * kState> sequence;
    std::copy_n(data_.state_.data(), kState, sequence.data());
    for (uint32_t* x = sequence.data(); x < sequence.data() + kState; x += kQuad) {
      const Quad joined = (load(x) & at::UMASK) | (load(x + 1) & at::LMASK);
      store(x + kState, load(x + at::MERSENNE_STATE_M) ^ (joined >> 1) ^ (-(joined & 1) & at::MATRIX_A));
    }
    std::copy_n(sequence.data() + kState, kState, data_.state_.data());
    data_.next_ = 0;
    data_.left_ = kState + 1;  // at::mt19937 counts one more than are left
  }

  at::mt19937_data_pod data_;
};

at::Tensor draw_bits_in_bulk(int64_t count, double p, const std::optional<at::Generator>& generator) {
  // A draw is 53 random bits as a fraction of one, and succeeds if it is below `p`.
  constexpr unsigned kFractionBits = 53;
  constexpr uint64_t kFractionMask = (uint64_t{1} << kFractionBits) - 1;
  const auto bound = static_cast<uint64_t>(std::ceil(std::ldexp(p, kFractionBits)));
  constexpr int64_t kBatch = 1024;
  std::array<uint32_t, 2 * kBatch> words;
  std::array<uint8_t, kBatch> draws;
  const auto pack = cpu::loops<uint8_t>().pack_positive;
  at::Tensor bits = at::empty({(count + 7) / 8}, at::kByte);
  auto* out = bits.mutable_data_ptr<uint8_t>();

  auto* source = at::get_generator_or_default<at::CPUGeneratorImpl>(generator, at::detail::getDefaultCPUGenerator());
  const std::lock_guard lock(source->mutex_);
  BulkTwister twister(source->engine());
  for (int64_t first = 0; first < count; first += kBatch) {
    const int64_t batch = std::min(kBatch, count - first);
    twister.generate(words.data(), static_cast<int>(2 * batch));
#pragma GCC unroll 4
    for (int64_t i = 0; i < batch; ++i) {
      draws[i] = ((uint64_t{words[2 * i]} << 32U | words[2 * i + 1]) & kFractionMask) < bound;
    }
    pack(draws.data(), out + first / 8, batch);
  }
  source->set_engine(twister.engine());
  return bits;
}

// Nothing says which generator this build's bernoulli_ uses, so try both on private generators.
bool bulk_draws_are_pytorchs() {
  const Geometry transposed{{25, 40}, {1, 25}, at::kByte};
  const at::Generator theirs = at::detail::createCPUGenerator();
  const at::Generator ours = theirs.clone();
  return at::equal(draw_bits_aten(transposed, 0.4, theirs), draw_bits_in_bulk(transposed.numel(), 0.4, ours)) &&
         at::equal(theirs.get_state(), ours.get_state());
}

}  // namespace

at::Tensor draw_bits(const Geometry& geometry, double p, const std::optional<at::Generator>& generator) {
  TORCH_CHECK_VALUE(p >= 0 && p <= 1, "slimgrad: a probability must be between 0 and 1, but got ", p);
  if (geometry.options.device().is_cpu()) {
    static const bool in_bulk = bulk_draws_are_pytorchs();
    if (in_bulk) return draw_bits_in_bulk(geometry.numel(), p, generator);
  }
  return draw_bits_aten(geometry, p, generator);
}

at::Tensor draw_bits_aten(const Geometry& geometry, double p, const std::optional<at::Generator>& generator) {
  // On the CPU the draws don't depend on the type, so the smallest will do.
  const auto options = geometry.options.device().is_cpu() ? geometry.options.dtype(at::kByte) : geometry.options;
  return pack_positive(at::empty_strided(geometry.sizes, geometry.strides, options).bernoulli_(p, generator));
}

}  // namespace slimgrad::detail
