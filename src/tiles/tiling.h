// Whether a chain runs in tiles, and in which.
//
// Note [Choosing tiles]
// Tiles decide the order of sums, so they follow from shapes and the stated budget alone, and never from live memory or
// a clock. A chain in tiles is computed a second time in backward. So is one that is whole and gets evicted, but the
// planner can spare that one where there is room. Tiles are therefore used only where whole tensors don't fit beside
// what the step has saved, and would take so much of the budget that evicting the rest might not be enough.
#pragma once

#include <atomic>

#include "tiles/chain.h"

namespace slimgrad::detail::tiles {

/// What a step allows when a chain begins.
struct Room {
  /// For "min" it is 0 until `for_tensor` has made one up.
  int64_t budget_bytes = 0;
  /// What plain PyTorch would have saved so far.
  int64_t saved_bytes = 0;
  /// The step's count of the bytes that were never whole.
  std::shared_ptr<std::atomic<int64_t>> tiled_bytes;

  /// Nothing if a chain that begins with a tensor of `bytes` surely needs no tiles.
  [[nodiscard]] std::optional<Room> for_tensor(int64_t bytes) const;
  /// Whether whole tensors that take `bytes` at once will do. Nothing more is saved after a loss.
  [[nodiscard]] bool suffices_for(int64_t bytes, bool is_loss = false) const;
  /// Whether a result of `bytes` is worth deferring.
  [[nodiscard]] bool is_wide(int64_t bytes) const;
};

/// A product of two inputs is slow on a few rows, since it reads the whole weight each time, and what follows it is
/// fastest on few enough to stay in the cache. So such a product is computed for a *block* of several tiles.
struct Block {
  const Expression* product;
  Box box;
  /// Whether each tile reads only rows after those of the tile before. The gradient then overwrites the block.
  bool is_read_in_order = true;
};

struct Tiling {
  struct Stage {
    std::vector<Block> blocks;
    std::vector<Box> tiles;  ///< Of the chain's root.
  };

  std::vector<Stage> stages;
  int64_t working_bytes = 0;  ///< About the most that one stage holds.
};

Tiling choose_tiling(const Chain& chain, const Room& room, c10::Device device);

/// Of the sums in which the gradients of the chain's inputs are gathered.
int64_t gradient_sum_bytes(const Chain& chain);

}  // namespace slimgrad::detail::tiles
