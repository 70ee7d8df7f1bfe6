// Note [Lanes]
// `Lanes<T>` is all that the loops know of an instruction set: a register of `kWidth` elements, held in the type that
// PyTorch computes `T` in, and a few operations on it. Masks are integers with a bit for each lane.
#pragma once

#include <ATen/OpMathType.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace slimgrad::detail::cpu::portable {

/// See `pack_halves`.
inline uint32_t halves_above(const void* x, int16_t zero, int16_t minus_infinity) {
  std::array<int16_t, 32> halves{};
  std::memcpy(halves.data(), x, sizeof halves);
  uint32_t mask = 0;
  for (unsigned i = 0; i < halves.size(); ++i) {
    mask |= static_cast<uint32_t>(halves[i] > zero || (halves[i] < 0 && halves[i] > minus_infinity)) << i;
  }
  return mask;
}

template <typename T>
struct Lanes {
  using Vector = at::opmath_type<T>;
  static constexpr int kWidth = 1;

  static Vector load(const T* x) { return *x; }
  static void store(T* y, Vector v) { *y = v; }
  static void store_bytes(uint8_t* y, Vector v) { *y = static_cast<uint8_t>(v); }
  static Vector broadcast(Vector value) { return value; }
  static Vector relu(Vector v) { return v < 0 ? 0 : v; }
  static uint32_t positive(Vector v) { return !(v <= 0); }
  static Vector select(uint32_t mask, Vector v) { return (mask & 1U) != 0 ? v : 0; }

  /// Where `v` is greater than `best`, or is NaN, it becomes `best`, and `position` becomes `where`.
  static void challenge(Vector& best, Vector& where, Vector v, Vector position) {
    const bool wins = v > best || std::isnan(v);
    best = wins ? v : best;
    where = wins ? position : where;
  }
};

}  // namespace slimgrad::detail::cpu::portable
