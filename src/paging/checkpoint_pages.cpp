#include "paging/checkpoint_pages.h"

#include <slimgrad/bytes.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "memory/resident.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kCopiedAtOnceBytes = 8_MiB;

/// Unmaps those of `pages` that are still the file's. One that has been written is the process's own, and stays.
void drop_unwritten(std::span<char> pages) {
  constexpr uint64_t kIsFilePage = uint64_t{1} << 61U;
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  std::vector<uint64_t> entries(pages.size() / page);
  std::ifstream table;
  table.rdbuf()->pubsetbuf(nullptr, 0);  // the kernel refuses to read part of an entry, which a buffer would ask for
  table.open("/proc/self/pagemap", std::ios::binary);
  table.seekg(static_cast<std::streamoff>(reinterpret_cast<uintptr_t>(pages.data()) / page * sizeof(uint64_t)));
  table.read(reinterpret_cast<char*>(entries.data()), static_cast<std::streamsize>(std::span(entries).size_bytes()));
  const auto is_unwritten = [](uint64_t entry) { return (entry & kIsFilePage) != 0; };
  for (auto first = entries.begin(); (first = std::find_if(first, entries.end(), is_unwritten)) != entries.end();) {
    const auto last = std::find_if_not(first, entries.end(), is_unwritten);
    madvise(pages.data() + (first - entries.begin()) * page, (last - first) * page, MADV_DONTNEED);
    first = last;
  }
}

}  // namespace

std::optional<std::span<char>> checkpoint_mapping_around(const void* address) {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {  // "begin-end rw-p offset device inode path"
    char* rest = nullptr;
    const uintptr_t begin = std::strtoull(line.c_str(), &rest, 16);
    const uintptr_t end = std::strtoull(rest + 1, &rest, 16);
    if (wanted < begin || wanted >= end) continue;
    std::string access;
    std::string offset;
    std::string device;
    uint64_t inode = 0;
    std::istringstream(rest) >> access >> offset >> device >> inode;
    if (!access.ends_with('p') || inode == 0) break;
    return std::span(const_cast<char*>(static_cast<const char*>(address)) - (wanted - begin), end - begin);
  }
  return std::nullopt;
}

void copy_from_checkpoint(std::span<char> mapping, std::span<const char> contents, const Home& home, int64_t offset) {
  for (int64_t done = 0; done < std::ssize(contents); done += kCopiedAtOnceBytes) {
    const auto piece = contents.subspan(done, std::min(kCopiedAtOnceBytes, std::ssize(contents) - done));
    const int64_t first = piece.data() - mapping.data();
    populate_pages(&mapping[first], std::ssize(piece), /*for_writing=*/false);
    home.write(offset + done, piece);
    // A fault maps its neighbours too, as far as a huge page reaches.
    const int64_t begin = std::max<int64_t>(first / kHugePageBytes - 1, 0) * kHugePageBytes;
    const int64_t end =
        std::min(((first + std::ssize(piece)) / kHugePageBytes + 2) * kHugePageBytes, std::ssize(mapping));
    drop_unwritten(mapping.subspan(begin, end - begin));
  }
}

}  // namespace slimgrad::detail
