// Numbers from the text files under /proc and /sys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace slimgrad::detail {

/// The number after `key` in a file of "key number" lines, or without a key, the file's first number.
inline std::optional<int64_t> read_number(const std::filesystem::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    std::istringstream words(line.substr(key.size()));
    if (int64_t number = 0; words >> number) return number;
  }
  return std::nullopt;
}

}  // namespace slimgrad::detail
