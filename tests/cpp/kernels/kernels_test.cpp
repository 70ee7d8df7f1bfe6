// Every instruction set's loops, and the ATen forms that other devices run, against slow and obvious ones.
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/bits.h"
#include "kernels/cpu/loops.h"
#include "kernels/draws.h"
#include "kernels/pooling.h"
#include "kernels/same_bits.h"

namespace slimgrad::detail {
namespace {

using kernel_testing::awkward_values;
using kernel_testing::same_bits;

at::Tensor packed_slowly(const at::Tensor& flags) {
  std::vector<uint8_t> bytes((flags.numel() + 7) / 8);
  for (int64_t i = 0; i < flags.numel(); ++i)
    bytes[i / 8] += flags.const_data_ptr<bool>()[i] ? 1U << static_cast<unsigned>(i % 8) : 0U;
  return torch::tensor(bytes, at::kByte);
}

// Runs `check(loops, count)` at each level that this machine has, for counts around the widths of its registers.
template <typename T, typename Check>
void at_every_level(const Check& check) {
  torch::manual_seed(0);
  for (int level = 0; level <= static_cast<int>(cpu::simd_level()); ++level) {
    for (const int64_t count : {0, 1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 100, 1021}) {
      SCOPED_TRACE(c10::str("level ", level, ", count ", count));
      check(cpu::loops<T>(static_cast<cpu::Simd>(level)), count);
    }
  }
}

template <typename T>
class SimdLoops : public ::testing::Test {};
using SimdTypes = ::testing::Types<float, double, c10::BFloat16, c10::Half>;
TYPED_TEST_SUITE(SimdLoops, SimdTypes);

TYPED_TEST(SimdLoops, WriteAndReadBits) {
  using T = TypeParam;
  at_every_level<T>([](const cpu::Loops<T>& loops, int64_t count) {
    const at::Tensor x = awkward_values({count}, c10::CppTypeToScalarType<T>::value);
    const at::Tensor y = torch::empty_like(x);
    const at::Tensor bits = torch::full({(count + 7) / 8}, 255, at::kByte);
    const T* in = x.const_data_ptr<T>();
    T* out = y.data_ptr<T>();
    auto* mask = bits.data_ptr<uint8_t>();

    loops.pack_positive(in, mask, count);
    EXPECT_TRUE(torch::equal(bits, packed_slowly(~x.le(0))));
    bits.fill_(255);
    loops.relu(in, out, mask, count);
    EXPECT_TRUE(same_bits(y, x.masked_fill(x.lt(0), 0)));
    EXPECT_TRUE(torch::equal(bits, packed_slowly(~x.le(0))));

    const at::Tensor flags = torch::rand({count}) < 0.5;
    bits.copy_(packed_slowly(flags));
    const T factor = static_cast<T>(1 / 0.87F);
    const at::Tensor noise = torch::zeros_like(x).masked_fill(flags, factor);
    loops.unpack(mask, factor, out, count);
    EXPECT_TRUE(same_bits(y, noise));
    loops.select(in, mask, out, count);
    EXPECT_TRUE(same_bits(y, x.masked_fill(~flags, 0)));
    loops.multiply(in, mask, factor, out, count);
    EXPECT_TRUE(same_bits(y, x * noise));
  });
}

TYPED_TEST(SimdLoops, FindWindowMaxima) {
  using T = TypeParam;
  at_every_level<T>([](const cpu::Loops<T>& loops, int64_t count) {
    const std::vector<cpu::Tap> taps = {{2, 0}, {0, 1}, {5, 130}, {3, 255}};
    const at::Tensor x = awkward_values({count + 5}, c10::CppTypeToScalarType<T>::value).round();
    const at::Tensor y = x.new_empty({count});
    std::vector<uint8_t> positions(count);
    const T* in = x.const_data_ptr<T>();
    loops.window_max(in, taps, y.data_ptr<T>(), positions.data(), count);

    const at::Tensor expected = torch::empty_like(y);
    for (int64_t i = 0; i < count; ++i) {
      cpu::Tap best = taps[0];
      for (const cpu::Tap& tap : taps) {
        const double value = in[tap.offset + i];
        if (value > static_cast<double>(in[best.offset + i]) || std::isnan(value)) best = tap;
      }
      expected.data_ptr<T>()[i] = in[best.offset + i];
      ASSERT_EQ(positions[i], best.position);
    }
    EXPECT_TRUE(same_bits(y, expected));
  });
}

template <typename T>
void pack_every_half() {
  const at::Tensor x = torch::arange(-32768, 32768, at::kShort).view(c10::CppTypeToScalarType<T>::value);
  for (const bool flushes : {true, false}) {
    at::Context::setFlushDenormal(flushes);
    at::Tensor expected = torch::empty({x.numel()}, at::kBool);
    for (int64_t i = 0; i < x.numel(); i += 1024) {  // in pieces that stay on this thread, whose mode it is
      const at::Tensor piece = x.narrow(0, i, 1024);
      expected.narrow(0, i, 1024).copy_(at::threshold_backward(torch::ones_like(piece), piece, 0));
    }
    for (int level = 0; level <= static_cast<int>(cpu::simd_level()); ++level) {
      const at::Tensor bits = torch::empty({x.numel() / 8}, at::kByte);
      cpu::loops<T>(static_cast<cpu::Simd>(level))
          .pack_positive(x.const_data_ptr<T>(), bits.data_ptr<uint8_t>(), x.numel());
      EXPECT_TRUE(torch::equal(bits, packed_slowly(expected))) << "level " << level << ", flushes " << flushes;
    }
  }
}

TEST(SimdLoopsOnHalves, PackEveryValueAsReluBackwardReadsIt) {
  pack_every_half<c10::BFloat16>();
  pack_every_half<c10::Half>();
}

TEST(SimdLoopsOnBytes, PackFlags) {
  at_every_level<uint8_t>([](const cpu::Loops<uint8_t>& loops, int64_t count) {
    const at::Tensor flags = torch::rand({count}) < 0.5;
    const at::Tensor bits = torch::empty({(count + 7) / 8}, at::kByte);
    loops.pack_positive(static_cast<const uint8_t*>(flags.const_data_ptr()), bits.data_ptr<uint8_t>(), count);
    EXPECT_TRUE(torch::equal(bits, packed_slowly(flags)));
  });
}

TEST(Draws, BothFormsFollowPyTorchsGeneratorFromAnyState) {
  for (const auto draw : {draw_bits, draw_bits_aten}) {
    at::Generator theirs = at::detail::createCPUGenerator(7);
    at::Generator ours = theirs.clone();
    // The Mersenne Twister's state lasts for 312 draws, and a single word puts the pairs out of step with it.
    for (const int64_t count : {0, 312, 1, 310, 311, 312, 313, 1024, 1025, 100'003}) {
      for (const double p : {0.0, 0.87, 1.0}) {
        const at::Tensor expected = torch::empty({count}).bernoulli_(p, theirs);
        EXPECT_TRUE(torch::equal(draw(Geometry::of(expected), p, ours), packed_slowly(expected > 0))) << count;
        EXPECT_TRUE(torch::equal(ours.get_state(), theirs.get_state())) << count;
      }
      EXPECT_TRUE(torch::equal(torch::rand({1}, ours), torch::rand({1}, theirs)));
    }
  }
}

TEST(Bits, BothFormsGoInMemoryOrder) {
  const at::Tensor memory = awkward_values({3, 5, 7, 3}, at::kFloat);
  const at::Tensor flags = ~memory.le(0);
  const at::Tensor x = memory.permute({0, 3, 1, 2});
  const at::Tensor with_gaps = torch::stack({memory, memory}, -1).select(-1, 0).permute({0, 3, 1, 2});
  const at::Tensor bits = packed_slowly(flags);
  EXPECT_TRUE(torch::equal(pack_positive(x), bits));
  EXPECT_TRUE(torch::equal(pack_positive_aten(x), bits));
  EXPECT_TRUE(torch::equal(pack_positive(with_gaps), bits));
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kLong}) {
    EXPECT_TRUE(same_bits(unpack_bits(bits, x.numel(), dtype), flags.flatten().to(dtype)));
    EXPECT_TRUE(same_bits(unpack_bits_aten(bits, x.numel(), dtype), flags.flatten().to(dtype)));
  }
  EXPECT_TRUE(same_bits(unpack_bits(bits, Geometry::of(x)), (~x.le(0)).to(at::kFloat)));
  EXPECT_EQ(unpack_bits_aten(pack_positive_aten(torch::empty({0, 2})), 0, at::kFloat).numel(), 0);
  EXPECT_THROW(unpack_bits(bits, x.numel() + 8, at::kFloat), c10::Error);
}

TEST(Pooling, BothFormsGivePyTorchsIndices) {
  const std::vector<PoolOptions> all = {{{3, 3}, {2, 2}, {1, 1}, {1, 1}, false},
                                        {{2, 9}, {1, 3}, {1, 4}, {3, 1}, true},  // wider than the input
                                        {{2, 3, 2}, {1, 2, 3}, {1, 1, 0}, {2, 1, 2}, true}};
  for (const PoolOptions& options : all) {
    const auto& [kernel, stride, padding, dilation, ceil_mode] = options;
    const bool is_2d = kernel.size() == 2;
    const at::Tensor x = is_2d ? awkward_values({2, 3, 9, 7}, at::kFloat) : awkward_values({2, 3, 4, 9, 7}, at::kFloat);
    const auto plain = is_2d ? at::max_pool2d_with_indices : at::max_pool3d_with_indices;
    const auto [expected, indices] = plain(x, kernel, stride, padding, dilation, ceil_mode);
    const Pool pool = Pool::of(x, options).value();
    for (const auto form : {pool_maxima_cpu, pool_maxima_aten}) {
      const auto [output, positions] = form(pool, x);
      EXPECT_TRUE(same_bits(output, expected));
      EXPECT_EQ(positions.scalar_type(), at::kByte);
      EXPECT_TRUE(torch::equal(pool_indices(pool, positions), indices));
    }
  }
}

TEST(Pooling, DeclinesAWindowThatHoldsOnlyPadding) {
  const PoolOptions options{{2, 2}, {1, 1}, {1, 1}, {3, 3}, false};
  EXPECT_FALSE(Pool::of(torch::zeros({1, 2, 2}), options));
  EXPECT_TRUE(Pool::of(torch::zeros({1, 3, 3}), options));
}

}  // namespace
}  // namespace slimgrad::detail
