#include "plan/variants.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace slimgrad::detail::plan {

std::vector<size_t> choose_variants(const Trace& trace, int64_t most_bytes) {
  std::vector<int64_t> saved_bytes(trace.ops.size());
  std::vector<ValueId> last_counted(trace.ops.size(), kNone);
  for (ValueId id = 0; id < std::ssize(trace.values); ++id) {
    if (trace.values[id].released == kNever) continue;  // It is part of the baselines.
    for (const OpId by : trace.values[id].saved_by) {
      if (std::exchange(last_counted[by], id) != id) saved_bytes[by] += trace.values[id].bytes;
    }
  }
  // Lower is better, and all that fit are equal in bytes.
  const auto rank = [&](OpId op, const Baseline& baseline, double seconds) {
    return std::pair(std::max({baseline.forward_bytes, baseline.backward_bytes + saved_bytes[op], most_bytes}),
                     seconds);
  };

  std::vector<std::optional<size_t>> best(trace.ops.size());
  for (size_t i = 0; i < trace.variants.size(); ++i) {
    const Variant& variant = trace.variants[i];
    const auto candidate = rank(variant.op, variant.baseline, variant.extra_seconds);
    if (candidate.first >= rank(variant.op, trace.ops[variant.op].baseline, 0).first) continue;
    std::optional<size_t>& incumbent = best[variant.op];
    if (!incumbent ||
        candidate < rank(variant.op, trace.variants[*incumbent].baseline, trace.variants[*incumbent].extra_seconds)) {
      incumbent = i;
    }
  }
  std::vector<size_t> chosen;
  for (size_t i = 0; i < trace.variants.size(); ++i) {
    if (best[trace.variants[i].op] == i) chosen.push_back(i);
  }
  return chosen;
}

Trace with_variants(const Trace& trace, std::span<const size_t> chosen) {
  Trace varied = trace;
  varied.variants.clear();
  for (const size_t i : chosen) {
    const Variant& variant = trace.variants[i];
    varied.ops[variant.op].workspace_bytes = variant.workspace_bytes;
    varied.ops[variant.op].baseline = variant.baseline;
  }
  return varied;
}

double extra_seconds(const Trace& trace, std::span<const size_t> chosen) {
  double seconds = 0;
  for (const size_t i : chosen) seconds += trace.variants[i].extra_seconds;
  return seconds;
}

}  // namespace slimgrad::detail::plan
