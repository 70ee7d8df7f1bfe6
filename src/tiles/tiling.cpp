#include "tiles/tiling.h"

#include <slimgrad/bytes.h>

#include "plan/liveness.h"

namespace slimgrad::detail::tiles {
namespace {

using plan::share_of;

// Shares of the budget.
constexpr double kLeftToRecomputing = 0.4;
constexpr double kUsableBeforeLoss = 0.75;
constexpr double kLeastLeftByGradients = 1.0 / 8;
constexpr double kBlockShare = 0.4;
constexpr double kTileShareInBlock = 0.1;
constexpr double kTileShare = 0.25;
// "min" takes a budget to be this share of the tensor, if that is large enough for tiles to be worth their overhead.
constexpr double kShareForMin = 1.0 / 8;
constexpr int64_t kLeastBytesForMin = 1_MiB;

constexpr int64_t kMostTensorsAtOnce = 4;
constexpr int64_t kGradientsAtOnce = 3;
constexpr int64_t kCachedBytes = 8_MiB;
constexpr int64_t kRowsAtFullSpeed = 256;
// However small the budget, smaller tiles would only make its refusal take long.
constexpr int64_t kMostTiles = 4096;
constexpr int64_t kRowMultiple = 8;

using Measure = c10::function_ref<int64_t(const Box&)>;

// Cuts along the outermost dimension that helps.
void split(const Box& box, int64_t limit_bytes, Measure bytes_of, std::vector<Box>& pieces) {
  constexpr double kShareOfHelpfulHalf = 0.8;
  const int64_t bytes = bytes_of(box);
  for (size_t dim = 0; bytes > limit_bytes && dim < box.size.size(); ++dim) {
    const int64_t size = box.size[dim];
    const auto helps = [&](int64_t start) {
      return bytes_of(box.narrow(dim, start, size / 2)) <= share_of(bytes, kShareOfHelpfulHalf);
    };
    if (size == 1 || !(helps(0) || helps(size - size / 2))) continue;
    int64_t length = std::clamp<int64_t>(
        share_of(size, static_cast<double>(limit_bytes) / static_cast<double>(bytes)), 1, (size + 1) / 2);
    if (length > 2 * kRowMultiple) length -= length % kRowMultiple;
    for (int64_t start = 0; start < size; start += length) {
      split(box.narrow(dim, start, std::min(length, size - start)), limit_bytes, bytes_of, pieces);
    }
    return;
  }
  pieces.push_back(box);
}

bool has_only_inputs(const Expression& expression) {
  return std::ranges::all_of(expression.inputs, [](const auto& input) { return input->kind == Expression::Kind::kInput; });
}

// Blocks are of no use where another product needs large tiles anyway, or where there is no cache to stay in.
bool has_blocks(const Chain& chain, c10::Device device) {
  const auto& all = chain.expressions();
  return device.is_cpu() && !is_matrix_product(chain.root()) &&
         std::ranges::any_of(all, [](const Expression* each) { return is_matrix_product(*each); }) &&
         std::ranges::all_of(all, [](const Expression* each) { return !is_matrix_product(*each) || has_only_inputs(*each); });
}

std::vector<Block> blocks_for(const Chain& chain, const Box& box) {
  std::vector<Block> blocks;
  chain.for_each_box(box, [&](const Expression& expression, const Box& part) {
    if (!is_matrix_product(expression)) return;
    const auto found = std::ranges::find(blocks, &expression, &Block::product);
    if (found == blocks.end()) return blocks.push_back({&expression, part});
    found->box = found->box.joined_with(part);
  });
  return blocks;
}

int64_t bytes_of(const std::vector<Block>& blocks) {
  int64_t bytes = 0;
  for (const Block& block : blocks) {
    bytes += block.product->bytes_of(block.box) * (block.is_read_in_order || !block.product->needs_gradient ? 1 : 2);
  }
  return bytes;
}

void check_order(const Chain& chain, Tiling::Stage& stage) {
  std::vector<int64_t> next_rows(stage.blocks.size());
  for (const Box& tile : stage.tiles) {
    for (const Block& read : blocks_for(chain, tile)) {
      const auto block = std::ranges::find(stage.blocks, read.product, &Block::product);
      int64_t& next_row = next_rows[block - stage.blocks.begin()];
      block->is_read_in_order = block->is_read_in_order && read.box.begin[0] >= next_row;
      next_row = read.box.end(0);
    }
  }
}

}  // namespace

std::optional<Room> Room::for_tensor(int64_t bytes) const {
  if (budget_bytes > 0) return suffices_for(kMostTensorsAtOnce * bytes) ? std::nullopt : std::optional(*this);
  return bytes < kLeastBytesForMin ? std::nullopt : std::optional(Room{share_of(bytes, kShareForMin), 0, tiled_bytes});
}

bool Room::suffices_for(int64_t bytes, bool is_loss) const {
  return bytes <= share_of(budget_bytes, kLeftToRecomputing) ||
         saved_bytes + bytes <= share_of(budget_bytes, is_loss ? 1 : kUsableBeforeLoss);
}

bool Room::is_wide(int64_t bytes) const {
  return kMostTensorsAtOnce * bytes > share_of(budget_bytes, kLeftToRecomputing);
}

int64_t gradient_sum_bytes(const Chain& chain) {
  int64_t bytes = 0;
  for (const Expression* input : chain.inputs()) {
    if (!input->needs_gradient || !chain.root().needs_gradient) continue;
    bytes += input->whole().numel() * static_cast<int64_t>(c10::elementSize(sum_type(input->dtype)));
  }
  return bytes;
}

Tiling choose_tiling(const Chain& chain, const Room& room, c10::Device device) {
  const bool is_blocked = has_blocks(chain, device);
  const auto tile_bytes = [&](const Box& box) {
    int64_t all = 0;
    int64_t most = 0;
    chain.for_each_box(box, [&](const Expression& expression, const Box& part) {
      if (expression.kind == Expression::Kind::kInput) return;
      const int64_t bytes = expression.bytes_of(expression.computed_for(part));
      if (expression.is_computed() && !(is_blocked && is_matrix_product(expression))) all += bytes;
      most = std::max(most, bytes);
    });
    return all + kGradientsAtOnce * most;
  };

  const Box whole = chain.root().whole();
  const int64_t free_bytes =
      std::max(room.budget_bytes - gradient_sum_bytes(chain), share_of(room.budget_bytes, kLeastLeftByGradients));
  int64_t tile_limit = share_of(free_bytes, is_blocked ? kTileShareInBlock : kTileShare);
  const bool has_weights = std::ranges::any_of(chain.expressions(), [](const auto* e) { return is_matrix_product(*e); });
  if (device.is_cpu() && (is_blocked || !has_weights)) tile_limit = std::min(tile_limit, kCachedBytes);
  tile_limit = std::max(tile_limit, std::min(tile_bytes(whole) / kMostTiles, kCachedBytes));

  std::vector<Box> boxes;
  if (is_blocked) {
    const std::vector<Block> all = blocks_for(chain, whole);
    const int64_t fast_bytes = bytes_of(all) / all[0].box.size[0] * (kRowsAtFullSpeed + kRowMultiple);
    const int64_t limit = std::max(std::min(share_of(free_bytes, kBlockShare), fast_bytes), tile_limit);
    split(whole, limit, [&](const Box& box) { return bytes_of(blocks_for(chain, box)); }, boxes);
  } else {
    boxes.push_back(whole);
  }

  Tiling tiling;
  for (const Box& box : boxes) {
    Tiling::Stage& stage = tiling.stages.emplace_back();
    split(box, tile_limit, tile_bytes, stage.tiles);
    if (is_blocked) {
      stage.blocks = blocks_for(chain, box);
      check_order(chain, stage);
    }
    tiling.working_bytes = std::max(tiling.working_bytes, bytes_of(stage.blocks) + tile_bytes(stage.tiles[0]));
  }
  return tiling;
}

}  // namespace slimgrad::detail::tiles
