// Reading IDX, the file format of MNIST and Fashion-MNIST.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <vector>

struct IdxArray {
  std::vector<int64_t> sizes;
  std::vector<uint8_t> bytes;
};

/// `path`, or else `path` with ".gz" added. Throws if neither is a file.
std::filesystem::path find_idx(const std::filesystem::path& path);

/// Reads an array of unsigned bytes with `rank` dimensions from a file, gzipped or not. Throws a `std::runtime_error`
/// that names the file if it is truncated, damaged or holds anything else.
IdxArray read_idx(const std::filesystem::path& path, size_t rank);
