// The loops of loops.h, written once. loops.cpp includes this in the namespace of each instruction set, with
// SLIMGRAD_TARGET as its attribute: a template parameter can't carry one. See Note [Lanes].

// A step does one register's worth of work, at element `i`. It reads its `x` and writes its `y`.

template <typename T>
struct PackStep {
  const T* x;
  template <typename L>
  SLIMGRAD_TARGET uint32_t run(int64_t i) const {
    return L::positive(L::load(x + i));
  }
};

template <typename T>
struct ReluStep {
  const T* x;
  T* y;
  template <typename L>
  SLIMGRAD_TARGET uint32_t run(int64_t i) const {
    const auto result = L::relu(L::load(x + i));
    L::store(y + i, result);
    return L::positive(result);
  }
};

template <typename T>
struct UnpackStep {
  T value;
  T* y;
  template <typename L>
  SLIMGRAD_TARGET void run(int64_t i, uint32_t mask) const {
    L::store(y + i, L::select(mask, L::broadcast(value)));
  }
};

template <typename T>
struct SelectStep {
  const T* x;
  T* y;
  template <typename L>
  SLIMGRAD_TARGET void run(int64_t i, uint32_t mask) const {
    L::store(y + i, L::select(mask, L::load(x + i)));
  }
};

template <typename T>
struct MultiplyStep {
  const T* x;
  at::opmath_type<T> factor;
  T* y;
  template <typename L>
  SLIMGRAD_TARGET void run(int64_t i, uint32_t mask) const {
    L::store(y + i, L::load(x + i) * L::select(mask, L::broadcast(factor)));
  }
};

// Some Xeons don't keep up with a stream of loads beside one of stores. A step with only one needs no help.
// Unless it is inlined first, GCC finds that this function has no effect and drops the call.
template <typename T, typename Step>
[[gnu::always_inline]] SLIMGRAD_TARGET inline void prefetch_after(const Step& step, int64_t i, int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(T);
  constexpr int64_t kAhead = 16 * kLine;
  if constexpr (requires { step.x == step.y; }) {
    if (i + kAhead + kWordBits > count) return;
    for (int64_t j = kAhead; j < kAhead + kWordBits; j += kLine) {
      __builtin_prefetch(step.x + i + j);
      __builtin_prefetch(step.y + i + j);
    }
  }
}

template <typename T, typename Step>
SLIMGRAD_TARGET void write_bits(Step step, uint8_t* bits, int64_t count) {
  int64_t i = 0;
  for (; i + kWordBits <= count; i += kWordBits) {
    prefetch_after<T>(step, i, count);
    Word word = 0;
#pragma GCC unroll 8
    for (unsigned j = 0; j < kWordBits; j += Lanes<T>::kWidth) word |= step.template run<Lanes<T>>(i + j) << j;
    std::memcpy(bits + i / 8, &word, sizeof word);
  }
  for (; i < count; ++i) {
    if (i % 8 == 0) bits[i / 8] = 0;
    bits[i / 8] |= step.template run<portable::Lanes<T>>(i) << bit_in_byte(i);
  }
}

// Widening takes longer than reading, so 16-bit floats are compared as integers, a word's worth at a time. Those above
// zero are positive or NaN, and so are the negative ones above minus infinity.
template <typename T>
SLIMGRAD_TARGET void pack_halves(const T* x, uint8_t* bits, int64_t count) {
  constexpr T kLeastNormal = std::numeric_limits<T>::min();
  constexpr auto kMinusInfinity = static_cast<int16_t>(std::numeric_limits<T>::infinity().x | 0x8000U);
  const volatile float denormal = std::numeric_limits<T>::denorm_min();
  const auto zero = static_cast<int16_t>(denormal > 0 ? 0 : kLeastNormal.x - 1);  // this thread may flush denormals
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kWordBits <= count; i += kWordBits) {
    const Word word = halves_above(x + i, zero, kMinusInfinity);
    std::memcpy(bits + i / 8, &word, sizeof word);
  }
  write_bits<T>(PackStep<T>{x + i}, bits + i / 8, count - i);
}

template <typename T, typename Step>
SLIMGRAD_TARGET void read_bits(Step step, const uint8_t* bits, int64_t count) {
  int64_t i = 0;
  for (; i + kWordBits <= count; i += kWordBits) {
    prefetch_after<T>(step, i, count);
    Word word = 0;
    std::memcpy(&word, bits + i / 8, sizeof word);
#pragma GCC unroll 8
    for (unsigned j = 0; j < kWordBits; j += Lanes<T>::kWidth) step.template run<Lanes<T>>(i + j, word >> j);
  }
  for (; i < count; ++i) step.template run<portable::Lanes<T>>(i, Word{bits[i / 8]} >> bit_in_byte(i));
}

template <typename L, typename T>
SLIMGRAD_TARGET void window_max(const T* x, std::span<const Tap> taps, T* y, uint8_t* positions, int64_t count) {
  if constexpr (L::kWidth > 1) {
    if (count < L::kWidth) return window_max<portable::Lanes<T>>(x, taps, y, positions, count);
  }
  using Number = at::opmath_type<T>;
  for (int64_t next = 0; next < count; next += L::kWidth) {
    const int64_t i = std::min(next, count - L::kWidth);  // the last register overlaps the one before
    auto best = L::load(x + taps[0].offset + i);
    auto where = L::broadcast(static_cast<Number>(taps[0].position));
    for (const Tap& tap : taps.subspan(1)) {
      L::challenge(best, where, L::load(x + tap.offset + i), L::broadcast(static_cast<Number>(tap.position)));
    }
    L::store(y + i, best);
    L::store_bytes(positions + i, where);
  }
}

template <typename T>
Loops<T> make_loops() {
  Loops<T> all{};
  if constexpr (sizeof(T) == 2) {
    all.pack_positive = pack_halves<T>;
  } else {
    all.pack_positive = [](const T* x, uint8_t* bits, int64_t count) { write_bits<T>(PackStep<T>{x}, bits, count); };
  }
  if constexpr (!std::is_integral_v<T>) {
    all.relu = [](const T* x, T* y, uint8_t* bits, int64_t count) { write_bits<T>(ReluStep<T>{x, y}, bits, count); };
    all.unpack = [](const uint8_t* bits, T value, T* y, int64_t count) {
      read_bits<T>(UnpackStep<T>{value, y}, bits, count);
    };
    all.select = [](const T* x, const uint8_t* bits, T* y, int64_t count) {
      read_bits<T>(SelectStep<T>{x, y}, bits, count);
    };
    all.multiply = [](const T* x, const uint8_t* bits, T factor, T* y, int64_t count) {
      read_bits<T>(MultiplyStep<T>{x, factor, y}, bits, count);
    };
    all.window_max = window_max<Lanes<T>, T>;
  }
  return all;
}
