#include "scope/tiling_calls.h"

#include "scope/call_monitor.h"
#include "scope/dispatcher.h"
#include "scope/packed_tensor.h"
#include "tiles/deferring.h"
#include "tiles/tiled_backward.h"
#include "torch/deferred_tensor.h"

namespace slimgrad::detail {
namespace {

at::Tensor record_tiled_operator(const tiles::TiledOperator& tiled) {
  const torch::jit::Stack arguments(tiled.inputs.begin(), tiled.inputs.end());
  const auto step = is_intercepting() ? ScopeDispatcher::step_recording(arguments) : nullptr;
  if (!step) return tiled.run();
  Step::CallSite site;
  Call call = step->prepare(rule_of_function("tiles"), nullptr, arguments, site);
  SaveCollector collector;
  at::Tensor result;
  try {
    const DefaultHookGuard hooked(&collector);
    const TrustedAccessGuard trusted(step->as_listener());
    result = tiled.run();
  } catch (...) {
    std::ranges::for_each(collector.saved, &PackedTensor::abandon);
    step->abandon(call);
    throw;
  }
  const OpaqueCall opaque{.rerun = tiled.rerun, .has_made = [](const c10::Storage&) { return true; }, .cost = tiled.cost};
  call.opaque = &opaque;
  step->commit(call, site, c10::IValue(result), collector.saved);
  return result;
}

}  // namespace

bool may_begin_tiles(const Step& step) {
  return step.may_tile() && *ScopeDispatcher::pauses_of_this_thread() == 0 && !CallMonitor::is_in_call() &&
         is_ordinary_forward();
}

bool try_tiles(Step& step, const OperatorCall& call, const OpRule& rule, int64_t bytes) {
  [[maybe_unused]] static const auto installed = tiles::TiledOperator::record = record_tiled_operator;
  // What has been saved only ever makes tiles likelier, and adding it up takes time.
  tiles::Room room = step.room_for_tiles(/*counts_saved=*/false);
  if (room.budget_bytes > 0 && !room.is_wide(bytes)) return false;
  const auto needed = step.room_for_tiles(/*counts_saved=*/true).for_tensor(bytes);
  return needed && tiles::try_deferring(call, rule, *needed);
}

}  // namespace slimgrad::detail
