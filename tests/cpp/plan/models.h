// Traces with the shapes of real models, in float32.
#pragma once

#include "plan/goal.h"
#include "plan/trace.h"

namespace slimgrad::detail::plan {

inline constexpr int64_t kMiB = int64_t{1024} * 1024;

/// Operators of one second that each save their input and make one MiB, with nothing else in memory.
Trace uniform_chain(int length);

/// ResNet-50 on 16 images.
Trace resnet50();

/// ViT-S/16 on 16 images, with fused attention.
Trace vit(int blocks = 12);

/// GPT-2's blocks on 2 x 512 tokens, with dropout, explicit attention and a GELU of elementwise operators.
Trace gpt2();

/// One layer of 256 units on a batch of 64, with the input's projection made for all steps at once, as ATen does.
Trace gru(int steps);

/// Blocks that add to a stream which no operator saves.
Trace unsaved_stream(int blocks);

/// A small graph of random sizes, costs and edges.
Trace random_graph(unsigned seed, int ops);

double forward_seconds(const Trace& trace);

/// With every saved value held and no other.
int64_t plain_peak_bytes(const Trace& trace);

inline Goal share_of_plain(const Trace& trace, double share) {
  return {Goal::Kind::kBudget, static_cast<int64_t>(share * static_cast<double>(plain_peak_bytes(trace)))};
}

}  // namespace slimgrad::detail::plan
