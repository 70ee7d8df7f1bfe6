#include "profile/growth.h"

#include <algorithm>
#include <cmath>

#include "profile/forecast.h"

namespace slimgrad::detail {
namespace {

/// The last trials, as far back as they are `alike`.
template <typename Alike>
std::span<const Trial> last_alike(std::span<const Trial> trials, const Alike& alike) {
  size_t count = 1;
  while (count < trials.size() && alike(trials[trials.size() - count - 1], trials.back())) ++count;
  return trials.last(count);
}

bool have_same_samples(const Trial& a, const Trial& b) {
  return std::ranges::equal(a.samples, b.samples, {}, &Sample::phase, &Sample::phase);
}

bool have_same_traces(const Trial& a, const Trial& b) {
  return std::ranges::equal(a.traces, b.traces, [](const plan::Trace& x, const plan::Trace& y) {
    return x.values.size() == y.values.size() &&
           std::ranges::equal(x.ops, y.ops, {}, &plan::Op::outputs, &plan::Op::outputs);
  });
}

/// A line through the last two trials. It bends only if four agree on how much, as when samples are compared pairwise:
/// a single bend is more likely a kernel that changed its method.
template <typename Read>
double extrapolate(std::span<const Trial> trials, int64_t batch, const Read& read) {
  const auto x = [&](size_t back) { return static_cast<double>(trials[trials.size() - 1 - back].batch); };
  const auto y = [&](size_t back) { return static_cast<double>(read(trials[trials.size() - 1 - back])); };
  const auto slope = [&](size_t back) { return (y(back) - y(back + 1)) / (x(back) - x(back + 1)); };
  const auto bend = [&](size_t back) { return (slope(back) - slope(back + 1)) / (x(back) - x(back + 2)); };
  const auto at = static_cast<double>(batch);
  const bool bends = trials.size() >= 4 && std::abs(bend(0) - bend(1)) < bend(0) / 16;
  return std::max(y(0) + (at - x(0)) * (std::max(slope(0), 0.0) + (bends ? bend(0) * (at - x(1)) : 0)), 0.0);
}

/// With only one trial to go by, all is taken to grow but what was there before, gradients and the optimiser's step.
double grow_alone(const Trial& trial, const Sample& sample, int64_t batch) {
  const int64_t growing_bytes = sample.peak_bytes - trial.samples.front().start_bytes - sample.new_gradient_bytes;
  const double growth = static_cast<double>(batch) / static_cast<double>(trial.batch) - 1;
  const bool grows = sample.phase != Profile::Phase::kOptimizer && growing_bytes > 0;
  return static_cast<double>(sample.peak_bytes) + (grows ? growth * static_cast<double>(growing_bytes) : 0);
}

double highest_sample(std::span<const Trial> trials, int64_t batch, std::optional<Profile::Phase> only) {
  trials = last_alike(trials, have_same_samples);
  const Trial& last = trials.back();
  double highest = 0;
  for (size_t i = 0; i < last.samples.size(); ++i) {
    if (only && last.samples[i].phase != only) continue;
    const auto peak_bytes = [i](const Trial& trial) { return trial.samples[i].peak_bytes; };
    highest = std::max(highest, trials.size() == 1 ? grow_alone(last, last.samples[i], batch)
                                                   : extrapolate(trials, batch, peak_bytes));
  }
  return highest;
}

plan::Trace grow_trace(std::span<const Trial> trials, size_t index, int64_t batch) {
  plan::Trace grown = trials.back().traces[index];
  const auto grow = [&](const auto& field) {
    auto& number = field(grown);
    number = static_cast<std::remove_reference_t<decltype(number)>>(
        extrapolate(trials, batch, [&](const Trial& trial) { return field(trial.traces[index]); }));
  };
  for (size_t i = 0; i < grown.values.size(); ++i) {
    grow([i](auto& trace) -> auto& { return trace.values[i].bytes; });
  }
  for (size_t i = 0; i < grown.ops.size(); ++i) {
    grow([i](auto& trace) -> auto& { return trace.ops[i].seconds; });
    grow([i](auto& trace) -> auto& { return trace.ops[i].workspace_bytes; });
    grow([i](auto& trace) -> auto& { return trace.ops[i].baseline.forward_bytes; });
    grow([i](auto& trace) -> auto& { return trace.ops[i].baseline.waiting_bytes; });
    grow([i](auto& trace) -> auto& { return trace.ops[i].baseline.backward_bytes; });
  }
  return grown;
}

}  // namespace

double predict_peak(std::span<const Trial> trials, int64_t batch) {
  return highest_sample(trials, batch, std::nullopt);
}

double predict_least_peak(std::span<const Trial> trials, int64_t batch) {
  const std::span<const Trial> alike = last_alike(trials, have_same_traces);
  const Trial& last = alike.back();
  if (alike.size() == 1 || last.traces.empty()) return predict_peak(trials, batch);

  // A budget counts from the start of its own forward, and all but the first begin with gradients in place.
  const double start_bytes = extrapolate(alike, batch, [](const Trial& trial) { return trial.samples[0].start_bytes; });
  const int64_t gradient_bytes = std::ranges::max(last.samples, {}, &Sample::new_gradient_bytes).new_gradient_bytes;
  int64_t most_bytes = 0;
  for (size_t i = 0; i < last.traces.size(); ++i) {
    most_bytes =
        std::max(most_bytes, least_accepted_budget(grow_trace(alike, i, batch)) + (i > 0 ? gradient_bytes : 0));
  }
  return std::max(start_bytes + static_cast<double>(most_bytes),
                  highest_sample(trials, batch, Profile::Phase::kOptimizer));
}

}  // namespace slimgrad::detail
