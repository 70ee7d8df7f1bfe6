#include "streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>
#include <deque>

#include "device.h"
#include "memory.h"

namespace testdev {
namespace {

constexpr c10::StreamId kStreams = 33;  // the default one, and a pool that is handed out in turn

/// For each stream, how many of its tasks are known to come before.
using Clock = std::array<int64_t, kStreams>;

struct Queue {
  std::deque<std::function<void()>> waiting;
  int64_t done = 0;
  Clock clock{};
  bool asked = false;
};

struct Event {
  Moment moment;
  Clock clock{};
  bool asked = false;
  std::chrono::steady_clock::time_point recorded;
};

struct Timeline {
  std::recursive_mutex mutex;
  std::array<Queue, kStreams> queues;
  Clock host{};
  c10::StreamId handed_out = 0;
};

Timeline& timeline() {
  static auto* const instance = new Timeline;  // tensors may outlive static objects
  return *instance;
}

// The devices share their streams, so only a copy's place differs between them, and not its order.
thread_local c10::StreamId thread_stream = 0;
thread_local c10::DeviceIndex thread_device = 0;
std::atomic<int64_t> host_waits = 0;

void merge(Clock& into, const Clock& from) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], from[i]);
}

void run_until(Moment moment) {
  for (Queue& queue = timeline().queues[moment.stream]; queue.done < moment.tasks;) {
    const std::function<void()> task = std::move(queue.waiting.front());
    queue.waiting.pop_front();
    ++queue.done;
    task();
  }
}

void wait_on_host(Moment moment, const Clock& clock) {
  run_until(moment);
  merge(timeline().host, clock);
}

// The first answer about unfinished work is "not yet", and the next "done", so that polling ends.
bool poll(Moment moment, const Clock& clock, bool& asked) {
  asked = !asked && !has_passed(moment);
  if (!asked) wait_on_host(moment, clock);
  return !asked;
}

c10::Stream stream_with(c10::Device on, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, on.has_index() ? on : device(), id);
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return device(); }
  void uncheckedSetDevice(c10::Device target) const noexcept override {
    if (target.has_index()) thread_device = target.index();
  }

  void setDevice(c10::Device target) const override {
    TORCH_CHECK(target.index() < kDevices, "There is no ", target);
    uncheckedSetDevice(target);
  }

  c10::Device exchangeDevice(c10::Device target) const override {
    const c10::Device before = device();
    setDevice(target);
    return before;
  }

  c10::Stream getStream(c10::Device on) const override { return stream_with(on, thread_stream); }
  c10::Stream getDefaultStream(c10::Device on) const override { return stream_with(on, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device on, bool /*urgent*/) const override { return getNewStream(on, 0); }

  c10::Stream getNewStream(c10::Device on, int /*priority*/) const override {
    const auto lock = lock_device();
    return stream_with(on, 1 + (timeline().handed_out++ % (kStreams - 1)));
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with(stream.device(), std::exchange(thread_stream, stream.id()));
  }

  bool queryStream(const c10::Stream& stream) const override {
    const auto lock = lock_device();
    Queue& queue = timeline().queues[stream.id()];
    return poll(now_on(stream.id()), queue.clock, queue.asked);
  }

  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream.id()); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { synchronize_all(); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const auto lock = lock_device();
    if (*event == nullptr) *event = new Event;
    event_at(*event) = {.moment = now_on(stream.id()),
                        .clock = timeline().queues[stream.id()].clock,
                        .recorded = std::chrono::steady_clock::now()};
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    const auto lock = lock_device();
    merge(timeline().queues[stream.id()].clock, event_at(event).clock);
    enqueue(stream.id(), [moment = event_at(event).moment] { run_until(moment); });
  }

  bool queryEvent(void* event) const override {
    const auto lock = lock_device();
    return event == nullptr || poll(event_at(event).moment, event_at(event).clock, event_at(event).asked);
  }

  void synchronizeEvent(void* event) const override {
    const auto lock = lock_device();
    ++host_waits;
    if (event != nullptr) wait_on_host(event_at(event).moment, event_at(event).clock);
  }

  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    return std::chrono::duration<double, std::milli>(event_at(second).recorded - event_at(first).recorded).count();
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator().recordStream(data, stream);
  }

 private:
  static Event& event_at(void* event) { return *static_cast<Event*>(event); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

}  // namespace

c10::Device device() {
  return {kType, thread_device};
}

int64_t take_host_waits() {
  return host_waits.exchange(0);
}

std::unique_lock<std::recursive_mutex> lock_device() {
  return std::unique_lock(timeline().mutex);
}

c10::StreamId current_stream() {
  return thread_stream;
}

Moment now_on(c10::StreamId stream) {
  const auto lock = lock_device();
  return {stream, timeline().queues[stream].clock[stream]};
}

bool has_passed(Moment moment) {
  const auto lock = lock_device();
  return timeline().queues[moment.stream].done >= moment.tasks;
}

bool comes_after(c10::StreamId stream, Moment moment) {
  const auto lock = lock_device();
  return std::max(timeline().queues[stream].clock[moment.stream], timeline().host[moment.stream]) >= moment.tasks;
}

void enqueue(c10::StreamId stream, std::function<void()> task) {
  const auto lock = lock_device();
  Queue& queue = timeline().queues[stream];
  queue.waiting.push_back(std::move(task));
  ++queue.clock[stream];
}

void begin_kernel(c10::StreamId stream) {
  const auto lock = lock_device();
  enqueue(stream, [] {});
  run_until(now_on(stream));
}

void synchronize(c10::StreamId stream) {
  const auto lock = lock_device();
  ++host_waits;
  wait_on_host(now_on(stream), timeline().queues[stream].clock);
}

void synchronize_all() {
  for (c10::StreamId stream = 0; stream < kStreams; ++stream) synchronize(stream);
}

}  // namespace testdev
