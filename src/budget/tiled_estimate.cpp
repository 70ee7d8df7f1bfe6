#include "budget/tiled_estimate.h"

#include <slimgrad/bytes.h>

#include "plan/liveness.h"
#include "plan/planner.h"
#include "tiles/deferring.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kLeastTiledBytes = 256_KiB;
constexpr int64_t kNarrowing = 64;   // a result this much smaller is a loss, whichever operator gives it
constexpr double kRoomForTiles = 2;  // tiles take up to half of a budget
constexpr double kShareWorthTelling = 0.7;

struct WideChain {
  plan::OpId first;
  plan::OpId last;
  std::vector<plan::ValueId> values;
  bool is_tiled = true;
};

std::vector<WideChain> find_chains(const plan::Trace& trace, std::span<const TileRole> roles, int64_t least_bytes) {
  std::vector<WideChain> chains;
  std::vector<int> chain_of(trace.values.size(), -1);
  for (plan::OpId id = 0; id < std::ssize(roles); ++id) {
    const plan::Op& op = trace.ops[id];
    if (op.outputs.empty()) continue;
    const int64_t bytes = trace.values[op.outputs[0]].bytes;
    int joined = -1;
    for (const plan::ValueId input : op.inputs) {
      if (chain_of[input] < 0) continue;
      WideChain& chain = chains[chain_of[input]];
      const int64_t input_bytes = trace.values[input].bytes;
      chain.last = id;
      chain.is_tiled = chain.is_tiled && (roles[id] != TileRole::kNone || kNarrowing * bytes < input_bytes);
      if (2 * bytes > input_bytes) joined = chain_of[input];
    }
    if (joined < 0 && roles[id] == TileRole::kBeginsChain && bytes >= least_bytes) {
      joined = static_cast<int>(chains.size());
      chains.push_back({id, id});
    }
    if (joined < 0) continue;
    chain_of[op.outputs[0]] = joined;
    chains[joined].values.push_back(op.outputs[0]);
    for (const plan::OpId saver : trace.values[op.outputs[0]].saved_by) {
      chains[joined].last = std::max(chains[joined].last, saver);
    }
  }
  std::erase_if(chains, [](const WideChain& chain) { return !chain.is_tiled; });
  return chains;
}

void lower(plan::Baseline& baseline, int64_t forward_bytes, int64_t backward_bytes) {
  baseline = {std::max<int64_t>(baseline.forward_bytes - forward_bytes, 0),
              std::max<int64_t>(baseline.waiting_bytes - backward_bytes, 0),
              std::max<int64_t>(baseline.backward_bytes - backward_bytes, 0)};
}

}  // namespace

TileRole tile_role_of(const Call& call, Arguments results) {
  const bool is_large = !results.empty() && results[0].isTensor() && results[0].toTensor().defined() &&
                        bytes_of(results[0].toTensor()) >= kLeastTiledBytes;
  if (is_large && tiles::widened_bytes(call.rule, call.arguments) > 0) {
    return call.rule.tiles == Tiles::kConvolution ? TileRole::kRunsInSlabs : TileRole::kBeginsChain;
  }
  const bool is_ours = call.rule.is_builtin && !call.rule.is_aten;
  return call.rule.tiles != Tiles::kNever || is_ours ? TileRole::kContinuesChain : TileRole::kNone;
}

// The wide values take no memory, and a chain's operators take what the operator before them does.
std::optional<int64_t> least_tiled_budget(plan::Trace trace, std::span<const TileRole> roles, int64_t exact_bytes) {
  const std::vector<WideChain> chains = find_chains(trace, roles, exact_bytes / kNarrowing);
  if (chains.empty() && std::ranges::count(roles, TileRole::kRunsInSlabs) == 0) return std::nullopt;
  const auto op_count = static_cast<plan::OpId>(trace.ops.size());
  for (const WideChain& chain : chains) {
    for (const plan::ValueId id : chain.values) {
      plan::Value& value = trace.values[id];
      const bool is_held = value.released == plan::kNever;
      const plan::OpId end = std::min(value.released, op_count);
      for (plan::OpId op = is_held ? 0 : value.producer; op < end; ++op) {
        lower(trace.ops[op].baseline, op >= value.producer ? value.bytes : 0, is_held ? value.bytes : 0);
      }
      value.bytes = 0;
    }
  }
  for (const WideChain& chain : chains) {
    // The operator after the last may hold what is left of a loss.
    const plan::OpId end = std::min(chain.last + 2, op_count);
    for (plan::OpId op = chain.first; op < end; ++op) {
      trace.ops[op].baseline = trace.ops[chain.first - 1].baseline;
      trace.ops[op].workspace_bytes = 0;
    }
  }
  for (size_t op = 0; op < roles.size(); ++op) {
    if (roles[op] != TileRole::kRunsInSlabs) continue;
    plan::Baseline& baseline = trace.ops[op].baseline;
    const int64_t workspace_bytes = std::exchange(trace.ops[op].workspace_bytes, 0);
    baseline.forward_bytes -= workspace_bytes;
    baseline.backward_bytes = std::max(baseline.backward_bytes - workspace_bytes, baseline.waiting_bytes);
  }
  const int64_t least_bytes = plan::least_first_budget(trace, {.kind = plan::Goal::Kind::kBudget, .budget_bytes = 1});
  const int64_t bytes = plan::share_of(least_bytes, chains.empty() ? 1 : kRoomForTiles);
  if (bytes > plan::share_of(exact_bytes, kShareWorthTelling)) return std::nullopt;
  return parse_bytes(format_bytes(std::max<int64_t>(bytes, 1)));
}

}  // namespace slimgrad::detail
