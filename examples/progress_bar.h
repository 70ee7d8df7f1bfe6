#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

/// One line that is redrawn on a terminal. Into a file or a pipe, it prints a line for each tenth instead.
class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t total) : label_(std::move(label)), total_(std::max<int64_t>(total, 1)) {}

  void update(int64_t done, const std::string& note = "") {
    const int64_t tenth = done * 10 / total_;
    if (!terminal_ && tenth == std::exchange(last_tenth_, tenth)) return;
    std::string bar(static_cast<size_t>(std::clamp<int64_t>(done * kWidth / total_, 0, kWidth)), '#');
    bar.resize(kWidth, '.');
    std::printf("%s%s [%s] %lld/%lld  %s%s", terminal_ ? "\r" : "", label_.c_str(), bar.c_str(),
                static_cast<long long>(done), static_cast<long long>(total_), note.c_str(),
                terminal_ ? "\033[K" : "\n");
    std::fflush(stdout);
  }

  void finish() const {
    if (terminal_) std::putchar('\n');
  }

 private:
  static constexpr int64_t kWidth = 30;

  std::string label_;
  int64_t total_;
  int64_t last_tenth_ = -1;
  bool terminal_ = isatty(STDOUT_FILENO) != 0;
};
