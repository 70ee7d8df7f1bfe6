// Ordering work on an accelerator without waiting for it.
#pragma once

#include <c10/core/Event.h>

#include "torch/placement.h"

namespace slimgrad::detail {

/// What is queued on `later` from now on waits for what has been queued on `earlier`.
inline void order_after(c10::Stream earlier, c10::Stream later) {
  if (earlier == later) return;
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(later);
}

}  // namespace slimgrad::detail
