#include "memory/accelerator_meter.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <slimgrad/bytes.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "memory/nested_counters.h"
#include "rules/allocation_estimate.h"
#include "rules/op_rule.h"
#include "torch/observed_call.h"
#include "torch/placement.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

using AllocatorStat = c10::CachingAllocator::Stat;

// CUDA's allocator gives a request above this size a block up to this much larger, and counts all of it.
constexpr int64_t kUnsplitBytes = 1_MiB;

AllocatorStat allocated_on(c10::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0];
}

bool keeps_statistics(c10::Device device) {
  try {
    allocated_on(device);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

/// What may have been live between two readings, beside what they show.
enum class Between {
  kOperators,  ///< Only the allocator's own peak can tell. It is the user's to reset, so it tells only when it rises.
  kKernel,     ///< A workspace: all that was allocated may have been live at once.
  kTuning,     ///< cuDNN's trials, which take whatever is free and do without it. They don't count.
};

/// A device's meters, and what its allocator said last.
struct MeteredDevice {
  AllocatorStat last;
  int64_t last_reclaimable_bytes = 0;
  NestedCounters counters;

  void update(const AllocatorStat& now, int64_t reclaimable_bytes, Between between) {
    int64_t unseen_bytes = now.peak > last.peak && between != Between::kTuning ? now.peak : 0;
    if (between == Between::kKernel) {
      unseen_bytes = std::max(unseen_bytes, std::min(last.current + now.allocated - last.allocated, now.peak));
    }
    const int64_t left_out_bytes = reclaimable_bytes - std::exchange(last_reclaimable_bytes, reclaimable_bytes);
    const int64_t change_bytes = now.current - last.current - left_out_bytes;
    const int64_t high_bytes =
        std::max(now.current, unseen_bytes) - last.current - std::max<int64_t>(left_out_bytes, 0);
    counters.add(/*serial=*/0, change_bytes, std::max(change_bytes, high_bytes));
    last = now;
  }
};

struct Readings {
  std::mutex mutex;
  std::unordered_map<c10::Device, MeteredDevice> devices;  // those that have meters
  std::unordered_map<c10::Device, DeviceReclaimer*> reclaimers;
  int observing_meters = 0;
  at::CallbackHandle observer = at::INVALID_CALLBACK_HANDLE;  // while there are any
};

Readings& readings() {
  static auto* const instance = new Readings;  // never destroyed: graphs may outlive static objects
  return *instance;
}

/// Needs the lock.
int64_t reclaimable_on(c10::Device device) {
  const auto found = readings().reclaimers.find(device);
  return found == readings().reclaimers.end() ? 0 : found->second->reclaimable_bytes();
}

/// An operator that is running on a metered device.
struct RunningOperator final : at::ObserverContext {
  explicit RunningOperator(c10::Device device) : device(device) {}

  /// `cudaMallocAsync` keeps no running total of what it has allocated, so there only what is still live shows.
  [[nodiscard]] int64_t allocated_bytes(const AllocatorStat& now) const {
    return std::max(now.allocated - before.allocated, now.current - before.current);
  }
  [[nodiscard]] int64_t own_bytes(const AllocatorStat& now) const {
    return std::max<int64_t>(allocated_bytes(now) - nested_bytes, 0);
  }

  c10::Device device;
  RunningOperator* caller = nullptr;
  size_t call = 0;
  int64_t expected_bytes = 0;
  AllocatorStat before;
  int64_t nested_bytes = 0;
  bool tunes = false;
  bool is_repeated = false;
  int exceptions = std::uncaught_exceptions();
};

thread_local RunningOperator* innermost_operator = nullptr;

/// Brings the device's meters up to date, if it has any.
std::optional<AllocatorStat> read_allocator(c10::Device device) {
  Between between = innermost_operator == nullptr ? Between::kOperators : Between::kKernel;
  if (innermost_operator != nullptr && innermost_operator->tunes) between = Between::kTuning;
  const std::scoped_lock lock(readings().mutex);
  const auto found = readings().devices.find(device);
  if (found == readings().devices.end()) return std::nullopt;
  found->second.update(allocated_on(device), reclaimable_on(device), between);
  return found->second.last;
}

void ask_for_room(c10::Device device, int64_t bytes) {
  NestedCounters::Listeners listeners;
  {
    const std::scoped_lock lock(readings().mutex);
    const auto found = readings().devices.find(device);
    if (found != readings().devices.end()) found->second.counters.find_pressed(bytes, listeners);
  }
  for (const auto& listener : listeners) {
    if (const auto alive = listener.lock()) alive->on_pressure(bytes);
  }
}

std::optional<c10::Device> accelerator_among(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> found = requested_accelerator(arguments);
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (!found && !tensor.is_cpu() && is_plain(tensor)) found = tensor.device();
  });
  return found;
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& function) {
  const auto arguments = arguments_of(function);
  const auto device = accelerator_among(arguments);
  const auto now = device ? read_allocator(*device) : std::nullopt;
  if (!now) return nullptr;

  auto running = std::make_unique<RunningOperator>(*device);
  running->caller = innermost_operator;
  running->call = hash_of_call(function.name(), arguments);
  running->before = *now;
  const auto remembered = remembered_allocation(running->call);
  if (!remembered || at::globalContext().benchmarkCuDNN()) {
    const auto name = function.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!op) return nullptr;
    if (!remembered) running->expected_bytes = estimate_allocation(*op, arguments, device->type());
    thread_local ska::flat_hash_set<size_t> tuned_calls;  // each thread tries out algorithms for itself
    running->tunes =
        at::globalContext().benchmarkCuDNN() && rule_of(*op).may_be_tuned && tuned_calls.insert(running->call).second;
  }
  if (remembered) running->expected_bytes = *remembered;

  // Autocast, dispatch modes and our substitutes make the very call again. It is the inner one that allocates.
  for (RunningOperator* outer = running->caller; outer != nullptr; outer = outer->caller) {
    if (outer->call != running->call) continue;
    outer->is_repeated = true;
    outer->expected_bytes = 0;
  }
  if (int64_t bytes = running->expected_bytes; bytes > 0) {
    for (const RunningOperator* outer = running->caller; outer != nullptr; outer = outer->caller) {
      bytes += std::max<int64_t>(outer->expected_bytes - outer->own_bytes(*now), 0);
    }
    ask_for_room(*device, bytes + (bytes > kUnsplitBytes ? kUnsplitBytes : kEvictionBytes));
  }
  innermost_operator = running.get();
  return running;
}

void after_operator(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
  if (context == nullptr) return;
  const auto& running = *static_cast<RunningOperator*>(context);
  const auto leave = c10::make_scope_exit([&] { innermost_operator = running.caller; });
  const auto now = read_allocator(running.device);
  if (!now) return;
  if (running.caller != nullptr && running.caller->device == running.device) {
    running.caller->nested_bytes += running.allocated_bytes(*now);
  }
  if (running.is_repeated || std::uncaught_exceptions() > running.exceptions) return;
  // Where workspaces don't show, the guess stands in for them.
  const int64_t least_bytes = now->allocated == 0 ? running.expected_bytes : 0;
  remember_allocation(running.call,
                      running.tunes ? running.expected_bytes : std::max(running.own_bytes(*now), least_bytes));
}

class AcceleratorMeter final : public Meter {
 public:
  explicit AcceleratorMeter(c10::Device device) : device_(device) {
    read_allocator(device);
    {
      const std::scoped_lock lock(readings().mutex);
      counters_ = &readings()
                       .devices.try_emplace(device, MeteredDevice{allocated_on(device), reclaimable_on(device)})
                       .first->second.counters;
      counters_->open(counter_, /*serial=*/0);
    }
    set_observing(true);
  }

  ~AcceleratorMeter() override {
    set_observing(false);
    const std::scoped_lock lock(readings().mutex);
    counters_->close(counter_);
    if (counters_->empty()) readings().devices.erase(device_);
  }

  AcceleratorMeter(const AcceleratorMeter&) = delete;
  AcceleratorMeter& operator=(const AcceleratorMeter&) = delete;

  int64_t live_bytes() override {
    read_allocator(device_);
    const std::scoped_lock lock(readings().mutex);
    return counters_->live_bytes(counter_);
  }

  int64_t take_peak_bytes() override {
    read_allocator(device_);
    const std::scoped_lock lock(readings().mutex);
    return counters_->take_peak_bytes(counter_);
  }

  void call_above(int64_t threshold_bytes, std::weak_ptr<PressureListener> listener) override {
    const std::scoped_lock lock(readings().mutex);
    counter_.listener = std::move(listener);
    counters_->set_threshold(counter_, threshold_bytes);
  }

  void set_observing(bool observes) override {
    if (std::exchange(observes_, observes) == observes) return;
    const std::scoped_lock lock(readings().mutex);
    if (observes && readings().observing_meters++ == 0) {
      readings().observer = at::addGlobalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                                      .needsInputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
    } else if (!observes && --readings().observing_meters == 0) {
      at::removeCallback(readings().observer);
    }
  }

 private:
  c10::Device device_;
  NestedCounters* counters_;
  NestedCounters::Counter counter_;
  bool observes_ = false;
};

class BlindMeter final : public Meter {
 public:
  explicit BlindMeter(c10::Device device) : device_(device) {}

  int64_t live_bytes() override { return 0; }
  int64_t take_peak_bytes() override { return 0; }

  void call_above(int64_t /*threshold_bytes*/, std::weak_ptr<PressureListener> /*listener*/) override {
    counting_allocator(device_);
  }

 private:
  c10::Device device_;
};

}  // namespace

c10::DeviceAllocator& counting_allocator(c10::Device device) {
  TORCH_CHECK_NOT_IMPLEMENTED(keeps_statistics(device), "slimgrad: the allocator of ", device,
                              " keeps no statistics, so no budget or limit can be kept there. Give neither, or use "
                              "PyTorch's own allocator.");
  return *c10::getDeviceAllocator(device.type());
}

void leave_out_of_meters(c10::Device device, DeviceReclaimer& reclaimer) {
  const std::scoped_lock lock(readings().mutex);
  readings().reclaimers[device] = &reclaimer;
}

int64_t reclaimable_bytes_on(c10::Device device) {
  const std::scoped_lock lock(readings().mutex);
  return reclaimable_on(device);
}

void ask_meters_for_room(c10::Device device, int64_t bytes) {
  if (read_allocator(device)) ask_for_room(device, bytes + kEvictionBytes);
}

std::unique_ptr<Meter> start_accelerator_meter(c10::Device device) {
  if (!keeps_statistics(device)) return std::make_unique<BlindMeter>(device);
  return std::make_unique<AcceleratorMeter>(device);
}

}  // namespace slimgrad::detail
