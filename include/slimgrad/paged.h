// Building or loading a model that is larger than memory.
#pragma once

#include <memory>
#include <optional>
#include <string>

namespace slimgrad {
namespace detail {
class Births;
}  // namespace detail

/// While it lives, large tensors are born in a place outside memory, on whichever thread they are constructed, loaded,
/// cast or moved to a device. They are ordinary tensors, with or without a scope. Any thread may end it.
class Paged {
 public:
  /// `place` is a folder, or for an accelerator's tensors, "cpu". Those that host memory has no room for then go to
  /// `spill_folder`.
  explicit Paged(const std::string& place, const std::optional<std::string>& spill_folder = std::nullopt);

  /// Calls `close`, unless an exception is on its way.
  ~Paged() noexcept(false);
  Paged(const Paged&) = delete;
  Paged& operator=(const Paged&) = delete;

  /// Throws if a tensor has had to stay in memory, as when the disk is full.
  void close();

 private:
  std::unique_ptr<detail::Births> births_;
  int exceptions_at_entry_;
};

}  // namespace slimgrad
