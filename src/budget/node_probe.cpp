#include "budget/node_probe.h"

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "memory/meter.h"
#include "rules/node_rules.h"
#include "torch/allocation_error.h"
#include "torch/kernel_state.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

struct NoRoomForProbe final : AllocationError {};

struct Probe final : PressureListener {
  explicit Probe(c10::function_ref<bool(int64_t)> has_room) : has_room(has_room) {}

  void on_pressure(int64_t bytes) override;
  void update_peak() { peak_bytes = std::max(peak_bytes, meter->take_peak_bytes() + evicted_bytes); }

  c10::function_ref<bool(int64_t)> has_room;
  std::unique_ptr<Meter> meter;
  int64_t peak_bytes = 0;
  int64_t evicted_bytes = 0;  // which an accelerator's meter subtracts
  int64_t stand_in_bytes = 0;
  int64_t bytes_when_stopped = 0;
  bool takes_zeros_as_indices = false;
};

thread_local Probe* running_probe = nullptr;

void Probe::on_pressure(int64_t bytes) {
  if (running_probe != this || at::in_parallel_region() || has_room(bytes)) return;
  bytes_when_stopped = meter->live_bytes() + bytes;
  throw NoRoomForProbe();
}

int64_t bytes_of_gradient(const at::Tensor& gradient) {
  if (!gradient.defined()) return 0;
  if (gradient.is_sparse()) return bytes_of(gradient._values()) + bytes_of(gradient._indices());
  return bytes_of(gradient);
}

}  // namespace

std::optional<NodeBytes> probe_node(GraphNode& node, std::vector<at::Tensor> incoming, c10::Device device,
                                    c10::function_ref<bool(int64_t)> has_room) {
  const OwnOperatorsGuard own;
  const c10::NoGradGuard no_grad;
  const auto probe = std::make_shared<Probe>(has_room);
  probe->takes_zeros_as_indices = rule_of(node, Caution::kNone).saves_positions;
  running_probe = probe.get();
  const auto stop_probing = c10::make_scope_exit([] { running_probe = nullptr; });
  const auto start_meter = [&] {
    probe->meter = Meter::start(device, Meter::OtherThreads::kIgnored);
    probe->peak_bytes = probe->evicted_bytes = 0;
    if (device.is_cpu()) probe->meter->call_above(0, probe);
  };
  bool has_begun = false;
  NodeBytes bytes;
  try {
    start_meter();
    for (size_t i = 0; i < incoming.size(); ++i) {
      if (!incoming[i].defined() && !node.input_metadata(i).was_default_constructed()) {
        incoming[i] = node.input_metadata(i).zeros_like();
      }
    }
    start_meter();
    has_begun = true;
    for (const at::Tensor& result : node(std::vector(incoming)))
      bytes.result_bytes.push_back(bytes_of_gradient(result));
  } catch (const std::exception&) {  // a library may have wrapped NoRoomForProbe
    if (!has_begun || probe->bytes_when_stopped == 0) return std::nullopt;
  }
  probe->update_peak();
  bytes.peak_bytes = std::max(probe->peak_bytes, probe->bytes_when_stopped) - probe->stand_in_bytes;
  return bytes;
}

bool is_probing() {
  return running_probe != nullptr;
}

bool probe_takes_zeros_as_indices() {
  return running_probe->takes_zeros_as_indices;
}

void hide_from_probe(c10::function_ref<void()> evict) {
  if (running_probe == nullptr) return evict();
  Probe& probe = *running_probe;
  probe.update_peak();
  const int64_t live_bytes = probe.meter->live_bytes();
  evict();
  probe.evicted_bytes += live_bytes - probe.meter->live_bytes();
  probe.meter->take_peak_bytes();
}

void note_stand_in_for_probe(int64_t bytes) {
  running_probe->stand_in_bytes += bytes;
}

}  // namespace slimgrad::detail
