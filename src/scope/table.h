// Tables as plain text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace slimgrad::detail {

using TextTable = std::vector<std::vector<std::string>>;

/// Columns padded to one width, with no newline at the end. `alignment` has an 'l' or an 'r' for each column.
std::string format_table(const TextTable& lines, std::string_view alignment);

}  // namespace slimgrad::detail
