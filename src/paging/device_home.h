// Where an accelerator's tensor waits: pinned host memory, or a mapping of a file.
#pragma once

#include <ATen/core/Tensor.h>

#include "paging/home.h"
#include "paging/place.h"

namespace slimgrad::detail {

/// Its copies are operators on the current stream, which the caller hides from observers.
class DeviceHome {
 public:
  /// In host memory if `place` has that and its bound allows, and otherwise in the folder. Null, with the cause noted
  /// in `place`, if there is no room.
  static std::unique_ptr<DeviceHome> make(Place& place, int64_t bytes);
  ~DeviceHome();
  DeviceHome(const DeviceHome&) = delete;
  DeviceHome& operator=(const DeviceHome&) = delete;

  [[nodiscard]] void* address() const { return bytes_.data_ptr(); }
  /// Null in host memory.
  [[nodiscard]] const Home* in_file() const { return in_file_.get(); }

  /// With host memory, the host doesn't wait for these.
  void copy_from(const at::Tensor& on_device) const;
  void copy_to(const at::Tensor& on_device) const;

 private:
  DeviceHome() = default;

  std::unique_ptr<Home> in_file_;
  at::Tensor bytes_;
};

}  // namespace slimgrad::detail
