#include "profile/overheads.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/full.h>

#include <future>
#include <limits>

#include "profile/observed_step.h"
#include "replay/checksum.h"

namespace slimgrad::detail {
namespace {

constexpr int kProbeLayers = 48;
constexpr int kProbeOperators = 4 * kProbeLayers;
constexpr int kProbeRounds = 7;
constexpr int64_t kProbeWidth = 16;
constexpr size_t kProbeHashedBytes = 1_MiB;
// The probe runs alone and from warm caches. In a real step, Python and the kernels push slimgrad's code and records
// out of them. The factor is fitted to benchmarks/forecasts.py.
constexpr double kColdCacheFactor = 1.3;

/// The fastest of several timings, which is the one that other processes disturbed the least.
struct Fastest {
  double seconds = std::numeric_limits<double>::infinity();

  /// `work` returns the seconds that don't count.
  void time(c10::function_ref<double()> work) {
    const auto start = std::chrono::steady_clock::now();
    const double uncounted = work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds = std::min(seconds, elapsed.count() - uncounted);
  }
};

Overheads probe_overheads() {
  const auto filled = [](at::IntArrayRef sizes) { return at::full(sizes, 1.0 / kProbeWidth, at::kFloat); };
  const at::Tensor weight = filled({kProbeWidth, kProbeWidth}).requires_grad_();
  const at::Tensor bias = filled({kProbeWidth}).requires_grad_();
  const auto forward = [&] {
    at::Tensor x = filled({kProbeWidth, kProbeWidth});
    for (int layer = 0; layer < kProbeLayers; ++layer) x = at::addmm(bias, x, weight.t()).sigmoid().mul(x).add(x);
    return x.sum();
  };
  const Scope scope({.budget_bytes = kMinBudget});
  const std::string hashed(kProbeHashedBytes, 'x');

  Fastest plain;
  Fastest scoped;
  Fastest hashing;
  double sampled_seconds = std::numeric_limits<double>::infinity();
  size_t samples = 0;
  for (int round = 0; round < kProbeRounds; ++round) {
    plain.time([&] {
      forward().backward();
      return 0.0;
    });
    scoped.time([&] {
      scope.run(forward).backward();
      return scope.stats().recompute_seconds;
    });
    hashing.time([&] {
      std::ignore = hash_bytes(hashed, round);
      return 0.0;
    });
    StepLog log;
    StepObserver observer(log, at::kCPU, {});
    forward().backward();
    const Timeline timeline = observer.finish({}).timeline;
    sampled_seconds = std::min(sampled_seconds, timeline.samples.back().seconds);
    samples = timeline.samples.size();
  }
  const auto beyond_plain = [&](double seconds) { return std::max(seconds - plain.seconds, 0.0); };
  return {.seconds_per_sample = beyond_plain(sampled_seconds) / static_cast<double>(samples),
          .seconds_per_operator = kColdCacheFactor * beyond_plain(scoped.seconds) / kProbeOperators,
          .seconds_per_hashed_byte = hashing.seconds / kProbeHashedBytes};
}

}  // namespace

Overheads measure_overheads() {
  // A new thread has none of the caller's scopes, hooks and modes.
  return std::async(std::launch::async, probe_overheads).get();
}

}  // namespace slimgrad::detail
