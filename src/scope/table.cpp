#include "scope/table.h"

#include <algorithm>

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
      const std::string padding(widths[i] - line[i].size(), ' ');
      text += (alignment[i] == 'r' ? padding + line[i] : line[i] + padding) + "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
  }
  return text;
}

}  // namespace slimgrad::detail
