#include <c10/util/Exception.h>
#include <slimgrad/bytes.h>
#include <slimgrad/scope.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "torch/fmt.h"

namespace slimgrad {
namespace {

std::string_view trim_spaces(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

std::string in_lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return lower;
}

std::optional<long double> unit_bytes(std::string_view text) {
  const std::string unit = in_lower_case(text);
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) return {};
  return std::pow(rest == "b" ? 1000.0L : 1024.0L, static_cast<long double>(power + 1));
}

std::optional<int64_t> try_parse_bytes(std::string_view text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
  const auto unit = unit_bytes(trim_spaces(text.substr(digits.size())));
  double count = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), count, std::chars_format::fixed);
  if (!unit || error != std::errc() || end != digits.end()) return {};
  // "0.5" may be meant as a share, and "2.000" as two thousand.
  if (*unit == 1 && digits.find('.') != std::string_view::npos) return {};
  const long double bytes = std::round(count * *unit);
  if (bytes < 1 || bytes >= 0x1p62L) return {};
  return static_cast<int64_t>(bytes);
}

}  // namespace

int64_t parse_bytes(std::string_view text) {
  const std::string word = in_lower_case(trim_spaces(text));
  if (word == "min") return kMinBudget;
  return word == "auto" ? kAutoLimit : detail::parse_size(text);
}

int64_t detail::parse_size(std::string_view text) {
  const auto bytes = try_parse_bytes(trim_spaces(text));
  TORCH_CHECK_VALUE(bytes, "slimgrad: \"", text,
                    "\" is not a size. Give a positive whole number of bytes, or a number with a unit, such as "
                    "\"2GiB\", \"1.5 GB\", \"512m\" or \"2g\" (GB is 10^9; GiB and a bare G are 2^30).");
  return *bytes;
}

std::string format_bytes(int64_t bytes) {
  if (bytes == kMinBudget) return "min";
  if (bytes == kAutoLimit) return "auto";
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto count = static_cast<double>(bytes);
  size_t unit = 0;
  for (; std::abs(count) >= 1024; ++unit) count /= 1024;
  const int decimals = count == std::floor(count) || count >= 100 ? 0 : count >= 10 ? 1 : 2;
  const double scale = std::pow(10.0, decimals);
  return fmt::format("{:.{}f} {}", std::ceil(count * scale) / scale, decimals, kUnits[unit]);
}

}  // namespace slimgrad
