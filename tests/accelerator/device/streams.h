// Streams that do everything as late as they may, so that a missing wait gives wrong bytes every time.
//
// A queued task runs only when something has to wait for it: the host, a later kernel on its stream, or a stream that
// waits for a later event. Kernels run at once, so a missing wait for one of those is found by vector clocks instead.
#pragma once

#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <mutex>

namespace testdev {

/// The first `tasks` tasks of a stream.
struct Moment {
  c10::StreamId stream = 0;
  int64_t tasks = 0;
};

/// Guards the streams and the allocators. The functions below take it themselves.
std::unique_lock<std::recursive_mutex> lock_device();

c10::StreamId current_stream();
Moment now_on(c10::StreamId stream);
bool has_passed(Moment moment);

/// Whether what `stream` is given next is sure to run after `moment`.
bool comes_after(c10::StreamId stream, Moment moment);

void enqueue(c10::StreamId stream, std::function<void()> task);

/// Runs what `stream` has queued, and counts a kernel that the caller then runs. The host learns nothing from it.
void begin_kernel(c10::StreamId stream);

void synchronize(c10::StreamId stream);
void synchronize_all();

}  // namespace testdev
