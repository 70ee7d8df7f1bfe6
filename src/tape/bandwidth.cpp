#include "tape/bandwidth.h"

#include <ATen/ops/mm.h>
#include <c10/core/GradMode.h>

#include <chrono>
#include <map>

#include "rules/cost.h"
#include "torch/kernel_state.h"
#include "torch/placement.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kProbeSide = 512;
constexpr int64_t kProbeBytes = 2 * kProbeSide * kProbeSide * sizeof(float);
constexpr int kProbeRuns = 4;  // the first pays for setting up
constexpr int kQueuedProducts = 8;

template <typename Run>
double least_seconds_of(c10::Device device, const Run& run) {
  std::chrono::duration<double> least = std::chrono::hours(1);
  for (int i = 0; i < kProbeRuns; ++i) {
    const auto start = std::chrono::steady_clock::now();
    run();
    if (!device.is_cpu()) current_stream(device).synchronize();
    least = std::min<std::chrono::duration<double>>(least, std::chrono::steady_clock::now() - start);
  }
  return least.count();
}

double measure_transfers(OffloadBackend& store, c10::Device device) {
  const OwnOperatorsGuard own;
  const c10::AutoGradMode no_graph(false);
  const c10::Storage storage = allocate_storage(kProbeBytes, device);
  const at::Tensor matrices = flat_view(storage, at::kFloat).view({2, kProbeSide, kProbeSide}).fill_(1);
  const at::Tensor factor = matrices[0];
  at::Tensor product = matrices[1];

  const int products = device.is_cpu() ? 1 : kQueuedProducts;
  const double compute = least_seconds_of(device, [&] {
    for (int i = 0; i < products; ++i) at::mm_out(product, factor, factor);
  });
  bool has_room = true;
  const double round_trip = least_seconds_of(device, [&] {
    const auto offloaded = store.send(storage);
    has_room = has_room && offloaded && offloaded->finish_sending();
    if (!has_room) return;
    offloaded->start_fetching(storage);
    offloaded->finish_fetching();
  });
  const double modelled = products * product_cost(kProbeSide, kProbeSide, kProbeSide, sizeof(float), device).seconds;
  return has_room ? round_trip / 2 / kProbeBytes * modelled / compute : 0;
}

}  // namespace

double transfer_seconds_per_byte(OffloadBackend& store, c10::Device device) {
  static std::mutex mutex;
  static auto* const measured = new std::map<std::pair<std::string, std::string>, double>;
  const std::scoped_lock lock(mutex);
  double& seconds = (*measured)[{store.name(), device.str()}];
  if (seconds == 0 && store.capacity_bytes() > 0) seconds = measure_transfers(store, device);
  if (seconds == 0) store.lower_capacity(0);
  return seconds;
}

}  // namespace slimgrad::detail
