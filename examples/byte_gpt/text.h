// The text to train on.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

/// The bytes of a file, whatever its encoding.
inline std::string read_file(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) throw std::runtime_error(path.string() + " does not exist");
  if (std::filesystem::is_directory(path)) throw std::runtime_error(path.string() + " is a folder, not a file");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path.string() + " can't be read");
  return {std::istreambuf_iterator<char>(file), {}};
}

/// The docs and the sources of the repository in the current folder.
inline std::string read_repository() {
  std::vector<std::filesystem::path> paths;
  for (const char* folder : {"docs", "include", "src"}) {
    if (!std::filesystem::is_directory(folder)) {
      throw std::runtime_error("name a text file, or run this in slimgrad's repository to train on that");
    }
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      const auto extension = entry.path().extension();
      if (extension == ".md" || extension == ".h" || extension == ".cpp") paths.push_back(entry.path());
    }
  }
  std::ranges::sort(paths);
  std::string text;
  for (const auto& path : paths) text += read_file(path);
  return text;
}
