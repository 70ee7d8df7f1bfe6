#include "models.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace slimgrad::detail::plan {
namespace {

/// Sums over ranges of operators.
class Timeline {
 public:
  explicit Timeline(size_t ops) : steps_(ops + 2) {}

  void add(OpId begin, OpId end, int64_t bytes) {
    if (begin >= end) return;
    steps_[begin] += bytes;
    steps_[end] -= bytes;
  }
  [[nodiscard]] std::vector<int64_t> sums() const {
    std::vector<int64_t> sums(steps_.size());
    std::partial_sum(steps_.begin(), steps_.end(), sums.begin());
    return sums;
  }

 private:
  std::vector<int64_t> steps_;
};

/// Writes a trace as a program would leave it that releases each value after its last use.
class Builder {
 public:
  [[nodiscard]] int64_t bytes(ValueId value) const { return trace_.values[value].bytes; }

  ValueId input(int64_t size) { return opaque({}, size); }

  ValueId op(std::vector<ValueId> inputs, int64_t size, const std::vector<ValueId>& saved = {}, double flops = 0) {
    auto moved = static_cast<double>(size);
    for (const ValueId read : inputs) {
      moved += static_cast<double>(flops > 0 ? bytes(read) : std::min(bytes(read), size));
      trace_.values[read].released = now() + 1;
    }
    trace_.ops.push_back({.inputs = std::move(inputs),
                          .replayable = true,
                          .compute_bound = flops > 0,
                          .seconds = flops / 150e9 + moved / 20e9 + 2e-6});
    weight_bytes_.push_back(0);
    for (const ValueId value : saved) save(value);
    return output(size);
  }

  ValueId opaque(std::vector<ValueId> inputs, int64_t size) {
    const ValueId result = op(std::move(inputs), size);
    last_op().replayable = false;
    return result;
  }

  ValueId map(ValueId x) { return op({x}, bytes(x)); }
  ValueId map_saving(ValueId x) { return op({x}, bytes(x), {x}); }
  ValueId add(ValueId x, ValueId y) { return op({x, y}, bytes(x)); }
  ValueId multiply(ValueId x, ValueId y) { return op({x, y}, bytes(x), {x, y}); }

  ValueId in_place(std::vector<ValueId> inputs) {
    const ValueId target = inputs[0];
    const ValueId result = op(std::move(inputs), bytes(target));
    last_op().overwrites = target;
    trace_.values[target].released = now() - 1;
    return result;
  }

  /// A product or convolution with `rows` positions, `depth` terms in each sum and `width` results for each position.
  ValueId linear(ValueId x, int64_t rows, int64_t depth, int64_t width) {
    const ValueId result = op({x}, 4 * rows * width, {x}, 2.0 * static_cast<double>(rows * depth * width));
    weight_bytes_.back() = 4 * depth * width;
    return result;
  }

  ValueId norm(ValueId x, int64_t statistics) {
    const ValueId result = map_saving(x);
    save(output(4 * statistics));
    save(output(4 * statistics));
    return result;
  }

  /// One more output of the last operator.
  ValueId output(int64_t size) {
    trace_.values.push_back({.bytes = size, .producer = now() - 1, .released = now()});
    last_op().outputs.push_back(static_cast<ValueId>(trace_.values.size()) - 1);
    return last_op().outputs.back();
  }

  ValueId save(ValueId value) {
    trace_.values[value].saved_by.push_back(now() - 1);
    return value;
  }

  Op& last_op() { return trace_.ops.back(); }

  Trace finish() {
    const ValueId loss = op({last_op().outputs[0]}, 4);
    Timeline program(trace_.ops.size());
    Timeline waiting(trace_.ops.size());
    Timeline backward(trace_.ops.size());
    for (const Value& value : trace_.values) {
      program.add(value.producer, value.released, value.bytes);
      // A gradient lives from the backward of the last reader to that of the producer.
      waiting.add(value.producer, value.released - 1, value.bytes);
      backward.add(value.producer, value.released, value.bytes);
    }
    for (OpId id = 0; id < now(); ++id) {
      waiting.add(0, id, weight_bytes_[id]);
      backward.add(0, id + 1, weight_bytes_[id]);
      if (const ValueId target = trace_.ops[id].overwrites; target != kNone) {
        waiting.add(id - 1, id, bytes(target));
        backward.add(id, id + 1, bytes(target));
      }
    }
    const std::vector<int64_t> sums[] = {program.sums(), waiting.sums(), backward.sums()};
    for (OpId id = 0; id < now(); ++id) {
      Op& op = trace_.ops[id];
      op.baseline = {sums[0][id] + op.workspace_bytes, sums[1][id], sums[2][id] + op.workspace_bytes};
      if (!op.replayable) op.inputs.clear();
    }
    trace_.values[loss].released = kNever;
    return std::move(trace_);
  }

 private:
  [[nodiscard]] OpId now() const { return static_cast<OpId>(trace_.ops.size()); }

  Trace trace_;
  std::vector<int64_t> weight_bytes_;
};

}  // namespace

Trace uniform_chain(int length) {
  Trace trace;
  trace.values.push_back({.released = 1, .saved_by = {0}});
  for (OpId op = 0; op < length; ++op) {
    trace.ops.push_back({.inputs = {op}, .outputs = {op + 1}, .replayable = true, .compute_bound = true, .seconds = 1});
    trace.ops.back().baseline.forward_bytes = op == 0 ? kMiB : 2 * kMiB;
    trace.values.push_back({.bytes = kMiB, .producer = op, .released = op + 2, .saved_by = {op + 1}});
  }
  trace.values.back() = {.bytes = kMiB, .producer = length - 1, .released = length};
  return trace;
}

Trace resnet50() {
  Builder net;
  int64_t positions = int64_t{16} * 112 * 112;
  const auto conv_norm = [&](ValueId x, int64_t depth, int64_t width) {
    return net.norm(net.linear(x, positions, depth, width), width);
  };
  const auto relu = [&](ValueId x) { return net.save(net.in_place({x})); };

  ValueId x = relu(conv_norm(net.input(int64_t{4} * 16 * 3 * 224 * 224), 147, 64));
  positions /= 4;
  x = net.op({x}, net.bytes(x) / 4);
  net.save(net.output(net.bytes(x) / 4));
  int64_t channels = 64;
  int64_t width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      ValueId y = relu(conv_norm(x, channels, width));
      if (block == 0 && width > 64) positions /= 4;
      y = conv_norm(relu(conv_norm(y, 9 * width, width)), width, 4 * width);
      x = relu(net.in_place({y, block == 0 ? conv_norm(x, channels, 4 * width) : x}));
      channels = 4 * width;
    }
    width *= 2;
  }
  net.linear(net.op({x}, channels * 4 * 16), 16, channels, 1000);
  return net.finish();
}

Trace vit(int blocks) {
  constexpr int64_t kRows = int64_t{16} * 197;
  constexpr int64_t kWidth = 384;
  Builder net;
  ValueId x = net.input(4 * kRows * kWidth);
  for (int block = 0; block < blocks; ++block) {
    const ValueId qkv = net.map(net.linear(net.map(net.norm(x, kRows)), kRows, kWidth, 3 * kWidth));
    const ValueId attended = net.save(net.op({qkv}, net.bytes(x), {qkv}, 4.0 * kRows * 197 * kWidth));
    net.save(net.output(kRows * 4 * 6));
    x = net.add(net.linear(net.map(attended), kRows, kWidth, kWidth), x);
    const ValueId hidden = net.map_saving(net.linear(net.norm(x, kRows), kRows, kWidth, 4 * kWidth));
    x = net.add(x, net.linear(hidden, kRows, 4 * kWidth, kWidth));
  }
  net.linear(net.norm(x, kRows), 16, kWidth, 1000);
  return net.finish();
}

Trace gpt2() {
  constexpr int64_t kRows = 1024;
  constexpr int64_t kWidth = 768;
  constexpr double kAttentionFlops = 2.0 * kRows * 512 * kWidth;
  Builder net;
  const auto dropout = [&](ValueId x) {
    const ValueId mask = net.opaque({}, net.bytes(x) / 32);
    return net.op({x, mask}, net.bytes(x), {mask});
  };
  ValueId x = net.input(4 * kRows * kWidth);
  for (int block = 0; block < 12; ++block) {
    const ValueId qkv = net.linear(net.norm(x, kRows), kRows, kWidth, 3 * kWidth);
    const auto head = [&] { return net.op({qkv}, net.bytes(x)); };
    const ValueId query = head();
    const ValueId key = head();
    const ValueId scores = net.op({query, key}, kRows * 4 * 12 * 512, {query, key}, kAttentionFlops);
    const ValueId weights = dropout(net.save(net.map(net.map(scores))));
    const ValueId value = head();
    const ValueId attended = net.map(net.op({weights, value}, net.bytes(x), {weights, value}, kAttentionFlops));
    x = net.add(dropout(net.linear(attended, kRows, kWidth, kWidth)), x);

    const ValueId h = net.linear(net.norm(x, kRows), kRows, kWidth, 4 * kWidth);
    const ValueId half = net.map(h);
    const ValueId tanh = net.save(net.map(net.map(net.add(h, net.map(net.map_saving(h))))));
    x = net.add(x, dropout(net.linear(net.multiply(half, net.map(tanh)), kRows, 4 * kWidth, kWidth)));
  }
  net.norm(x, kRows);
  return net.finish();
}

Trace gru(int steps) {
  constexpr int64_t kBatch = 64;
  constexpr int64_t kUnits = 256;
  constexpr int64_t kState = 4 * kBatch * kUnits;
  Builder net;
  const ValueId projected = net.linear(net.input(kState * steps / 8), kBatch * steps, kUnits / 8, 3 * kUnits);
  ValueId h = net.input(kState);
  for (int step = 0; step < steps; ++step) {
    const ValueId gates = net.op({h}, 3 * kState, {h}, 6.0 * kBatch * kUnits * kUnits);
    const auto gate = [&] { return net.save(net.in_place({net.op({gates, projected}, kState)})); };
    const ValueId reset = gate();
    const ValueId update = gate();
    const ValueId gated = net.op({gates, reset}, kState, {gates, reset});
    const ValueId fresh = net.save(net.in_place({net.op({gated, projected}, kState)}));
    h = net.in_place({net.multiply(net.add(h, fresh), update), fresh});
  }
  return net.finish();
}

Trace unsaved_stream(int blocks) {
  constexpr int64_t kRows = 1024;
  constexpr int64_t kWidth = 256;
  Builder net;
  ValueId x = net.input(4 * kRows * kWidth);
  for (int block = 0; block < blocks; ++block) {
    const ValueId hidden = net.map_saving(net.linear(net.map(x), kRows, kWidth, 4 * kWidth));
    x = net.add(x, net.linear(hidden, kRows, 4 * kWidth, kWidth));
  }
  return net.finish();
}

Trace random_graph(unsigned seed, int ops) {
  std::mt19937 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % static_cast<unsigned>(bound)); };
  Builder net;
  ValueId last = net.input(kMiB);
  for (int i = 0; i < ops; ++i) {
    std::vector<ValueId> inputs{last};
    if (last > 0 && below(3) == 0) inputs.push_back(std::max(last - 1 - below(4), 0));
    std::vector<ValueId> saved;
    std::ranges::copy_if(inputs, std::back_inserter(saved), [&](ValueId) { return below(5) > 0; });
    const int64_t size = (1 + below(4)) * kMiB;
    last = net.op(inputs, size, saved, below(2) == 0 ? 0 : 1e8 * (1 + below(10)));
    net.last_op().replayable = below(12) > 0;
  }
  return net.finish();
}

double forward_seconds(const Trace& trace) {
  double seconds = 0;
  for (const Op& op : trace.ops) seconds += op.seconds;
  return seconds;
}

int64_t plain_peak_bytes(const Trace& trace) {
  const auto ops = static_cast<OpId>(trace.ops.size());
  Timeline forward(ops);
  Timeline backward(ops);
  for (const Value& value : trace.values) {
    if (value.saved_by.empty() || value.released == kNever) continue;
    forward.add(value.released, ops, value.bytes);
    backward.add(std::ranges::min(value.saved_by), ops, value.bytes);
  }
  const std::vector<int64_t> in_forward = forward.sums();
  const std::vector<int64_t> in_backward = backward.sums();
  int64_t peak = 0;
  for (OpId op = 0; op < ops; ++op) {
    const Baseline& baseline = trace.ops[op].baseline;
    peak = std::max({peak, baseline.forward_bytes + in_forward[op], baseline.backward_bytes + in_backward[op],
                     baseline.waiting_bytes + in_backward[op]});
  }
  return peak;
}

}  // namespace slimgrad::detail::plan
