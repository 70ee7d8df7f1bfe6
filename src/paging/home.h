// A tensor's memory as a shared mapping of a file.
//
// Note [Always valid]
// A tensor that has a home keeps one address, with valid memory behind it. Paging it out only unmaps its pages, which
// the kernel then writes to the disk and forgets if it needs the room. Whoever touches them brings them back. So code
// that we don't see, such as NumPy, a compiled graph or `torch.save`, is slow at worst and never wrong, and pages may
// be dropped at any moment from any thread.
#pragma once

#include <span>

#include "paging/folder.h"

namespace slimgrad::detail {

/// A part of a file, for reading it ahead.
struct FileRange {
  std::shared_ptr<const ScratchFile> file;
  int64_t offset = 0;
  int64_t bytes = 0;
  bool is_huge = false;
};

/// Its constructors throw std::system_error, and then have changed nothing.
class Home {
 public:
  /// New memory of `bytes`, at the start of a page.
  Home(Folder& folder, int64_t bytes);
  /// Takes the place of the whole pages in `memory`, with their contents, so every pointer into it stays valid. Nobody
  /// may be writing it. Ordinary pages come back when the home is destroyed, without the contents.
  Home(Folder& folder, std::span<char> memory);
  ~Home();
  Home(const Home&) = delete;
  Home& operator=(const Home&) = delete;

  [[nodiscard]] std::span<char> pages() const { return pages_; }
  [[nodiscard]] int64_t bytes() const { return std::ssize(pages_); }
  [[nodiscard]] FileRange range() const { return {extent_->file(), offset_, bytes(), is_huge_}; }

  /// Writes at `offset` into `pages()`, and maps none of them. Throws std::system_error.
  void write(int64_t offset, std::span<const char> contents) const;

  /// Takes its pages out of the process's resident memory.
  void drop() const;

  /// See `Extent::keep_cached`.
  void keep_cached() { extent_->keep_cached(); }

  /// In a forked child: writes no longer reach the file. It must not be dropped afterwards.
  void make_private() const;

 private:
  [[nodiscard]] bool map(int sharing) const;
  void make_ordinary() const;

  std::span<char> pages_;
  const bool is_overlay_;
  bool is_huge_;
  std::unique_ptr<Extent> extent_;
  int64_t offset_;
};

}  // namespace slimgrad::detail
