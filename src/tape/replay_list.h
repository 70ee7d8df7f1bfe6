// The operators that are known to repeat bit for bit.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace slimgrad::detail {

/// What an operator's time goes into.
enum class Work {
  kTraffic,         ///< Reading and writing each element once.
  kTranscendental,  ///< The same, with a polynomial for each.
  kNormalization,   ///< Several passes over the input.
  kWindow,          ///< Pooling, resampling and gathering, which vectorise poorly.
  kProduct,
  kConvolution,
  kAttention,
  kRecurrent,
  kRandom,
  kAllocation,  ///< None: the result is uninitialised.
};

/// For a name such as "aten::add_", which stands for all its overloads without an `out` argument. Empty if the
/// operator is never replayed.
std::optional<Work> replayable_work(std::string_view name);

std::vector<std::string_view> replayable_operators();

}  // namespace slimgrad::detail
