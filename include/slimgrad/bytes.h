// Byte sizes, in code and as text, and the memory that is held for later.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace slimgrad {

/// Reads a size as people type it: "2GiB", "1.5 GB", "512m", "4096". GB is 10^9; GiB and a bare G are 2^30.
/// "min" gives kMinBudget and "auto" gives kAutoLimit, so a program's option can go straight into ScopeOptions.
/// Throws `c10::ValueError`, with the accepted forms, for anything ambiguous or not positive.
int64_t parse_bytes(std::string_view text);

namespace detail {
/// Like `parse_bytes`, for where only a number makes sense.
int64_t parse_size(std::string_view text);
}  // namespace detail

/// Such as "245 MiB" or "1.21 GiB": three digits, rounded up, so that `parse_bytes` gives at least `bytes` back.
/// kMinBudget and kAutoLimit give their words.
std::string format_bytes(int64_t bytes);

/// While a Scope lives, the pages of freed CPU tensors are kept for the next ones. This gives them back to the system.
void empty_cache();

inline namespace literals {

constexpr int64_t operator""_KiB(unsigned long long count) {
  return static_cast<int64_t>(count << 10U);
}
constexpr int64_t operator""_MiB(unsigned long long count) {
  return static_cast<int64_t>(count << 20U);
}
constexpr int64_t operator""_GiB(unsigned long long count) {
  return static_cast<int64_t>(count << 30U);
}
constexpr int64_t operator""_MiB(long double count) {
  return static_cast<int64_t>(count * 1_MiB);
}
constexpr int64_t operator""_GiB(long double count) {
  return static_cast<int64_t>(count * 1_GiB);
}

}  // namespace literals
}  // namespace slimgrad
