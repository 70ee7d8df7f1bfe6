// A convolution by samples and by slabs. Its input and result stay whole, and only its workspace shrinks: the copies in
// a kernel's own layout, or an unfolded input.
#pragma once

#include "rules/op_rule.h"
#include "tiles/tiling.h"

namespace slimgrad::detail::tiles {

/// Of the input and the result together, or 0 for arguments that PyTorch would refuse.
int64_t convolution_bytes(Arguments arguments);

/// Replaces the arguments of `aten::convolution` with its result, unless there is room for the whole workspace.
bool try_convolution_in_tiles(torch::jit::Stack& stack, const Room& room);

}  // namespace slimgrad::detail::tiles
