// Tensors that lie in a private mapping of a checkpoint, as safetensors and `torch.load(mmap=True)` leave them.
//
// Such a mapping can't be a home: dropping its pages would lose what has been written to them. So they are copied.
#pragma once

#include <optional>
#include <span>

#include "paging/home.h"

namespace slimgrad::detail {

/// The private mapping of a file that `address` lies in, if any.
std::optional<std::span<char>> checkpoint_mapping_around(const void* address);

/// Copies `contents`, a part of `mapping`, to `offset` in `home`. Only a few of their pages are resident at a time.
void copy_from_checkpoint(std::span<char> mapping, std::span<const char> contents, const Home& home, int64_t offset);

}  // namespace slimgrad::detail
