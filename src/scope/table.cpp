#include "scope/table.h"

#include <algorithm>

#include "torch/fmt.h"

namespace slimgrad::detail {

std::string format_table(const TextTable& lines, std::string_view alignment) {
  std::vector<size_t> widths(alignment.size());
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const auto& line : lines) {
    if (&line != &lines.front()) text += '\n';
    for (size_t i = 0; i < line.size(); ++i) {
      text += fmt::format(fmt::runtime(alignment[i] == 'r' ? "{:>{}}  " : "{:<{}}  "), line[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
  }
  return text;
}

}  // namespace slimgrad::detail
