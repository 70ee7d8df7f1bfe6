#include "idx.h"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

namespace {

[[noreturn]] void reject(const std::filesystem::path& path, const std::string& reason) {
  throw std::runtime_error(path.string() + " " + reason);
}

/// zlib unpacks a gzipped file, and reads any other as it is.
class ByteReader {
 public:
  explicit ByteReader(const std::filesystem::path& path) : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) reject(path, std::string("can't be opened: ") + std::strerror(errno) + ".");
  }

  /// The next `count` bytes, or fewer if the file ends. It grows as it reads, as a wrong header may promise terabytes.
  std::vector<uint8_t> read(size_t count) {
    std::vector<uint8_t> bytes;
    while (bytes.size() < count) {
      const size_t start = bytes.size();
      const size_t wanted = std::min(count - start, kChunkBytes);
      bytes.resize(start + wanted);
      bytes.resize(start + read_chunk(&bytes[start], wanted));
      if (bytes.size() < start + wanted) break;
    }
    return bytes;
  }

 private:
  static constexpr size_t kChunkBytes = size_t{1} << 20U;

  size_t read_chunk(uint8_t* out, size_t count) {
    const int got = gzread(file_.get(), out, static_cast<unsigned>(count));
    int error = Z_OK;
    gzerror(file_.get(), &error);
    if (error == Z_BUF_ERROR) reject(path_, "is truncated: its gzip stream ends early. Fetch it again.");
    if (error == Z_ERRNO) reject(path_, std::string("can't be read: ") + std::strerror(errno) + ".");
    if (got < 0 || error != Z_OK) reject(path_, "is damaged: it doesn't decompress. Fetch it again.");
    return static_cast<size_t>(got);
  }

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

std::vector<int64_t> read_sizes(ByteReader& reader, const std::filesystem::path& path, size_t rank) {
  constexpr uint8_t kUnsignedBytes = 8;
  const auto header = reader.read(4 + 4 * rank);
  if (header.size() >= 4 && (header[0] != 0 || header[1] != 0 || header[2] != kUnsignedBytes)) {
    reject(path, "isn't an IDX file of bytes: it doesn't begin with 00 00 08. Check that it is Fashion-MNIST's.");
  }
  if (header.size() >= 4 && header[3] != rank) {
    reject(path, "has " + std::to_string(header[3]) + " dimension(s), not " + std::to_string(rank) +
                     ". Check that images and labels haven't been swapped.");
  }
  if (header.size() < 4 + 4 * rank) reject(path, "is truncated: it ends within its header. Fetch it again.");

  std::vector<int64_t> sizes(rank);
  for (size_t i = 0; i < 4 * rank; ++i) sizes[i / 4] = sizes[i / 4] * 256 + header[4 + i];  // big-endian
  return sizes;
}

}  // namespace

std::filesystem::path find_idx(const std::filesystem::path& path) {
  for (const std::filesystem::path& candidate : {path, std::filesystem::path(path) += ".gz"}) {
    if (std::filesystem::is_regular_file(candidate)) return candidate;
  }
  reject(path, "is missing, with or without .gz. Install dataset-fashion-mnist, or name the folder that has it.");
}

IdxArray read_idx(const std::filesystem::path& path, size_t rank) {
  ByteReader reader(path);
  IdxArray array{.sizes = read_sizes(reader, path, rank)};
  size_t expected = 1;
  for (const int64_t size : array.sizes) {
    if (__builtin_mul_overflow(expected, size, &expected)) {
      reject(path, "is damaged: its header promises more bytes than a file can hold. Fetch it again.");
    }
  }
  array.bytes = reader.read(expected);
  if (array.bytes.size() < expected) {
    reject(path, "is truncated: it has " + std::to_string(array.bytes.size()) + " of the " + std::to_string(expected) +
                     " bytes that its header promises. Fetch it again.");
  }
  if (!reader.read(1).empty()) reject(path, "is damaged: it is longer than its header says. Fetch it again.");
  return array;
}
