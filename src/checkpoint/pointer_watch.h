// Finding the writes that a checkpointed function makes through pointers: NumPy's, Triton's or compiled code's.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace slimgrad::detail {

/// Watches storages for the length of one run, with the traps of torch/write_watch.h. Tensors that aren't plain are
/// ignored. Used by one thread, though any thread may take a pointer.
class PointerWatch {
 public:
  PointerWatch();
  ~PointerWatch();
  PointerWatch(const PointerWatch&) = delete;
  PointerWatch& operator=(const PointerWatch&) = delete;

  /// What it means when someone takes a mutable pointer.
  enum class OnPointer {
    kAssumeWrite,
    /// Compare checksums from then on. A pointer is also taken just to read, perhaps in only one of the two runs, as
    /// when a function logs `tensor.numpy()` unless it is recomputing.
    kCompare,
  };

  /// Does nothing if the storage is watched already.
  void watch(const at::Tensor& tensor, OnPointer on_pointer);

  /// Whether the storage may have been written through a pointer since it was watched.
  [[nodiscard]] bool was_written(const at::Tensor& tensor);

  /// After an operator has written the tensor, so that the next comparison doesn't blame a pointer.
  void note_known_write(const at::Tensor& tensor);

  /// How many storages have had a pointer taken so far.
  [[nodiscard]] int64_t exposed_count() const;

  /// While it lives, pointers don't count. For PyTorch's kernels and our checksums, which take them to read, or to make
  /// writes that are known.
  class Trust {
   public:
    explicit Trust(PointerWatch& watch);
    ~Trust();
    Trust(const Trust&) = delete;
    Trust& operator=(const Trust&) = delete;

   private:
    PointerWatch& watch_;
  };

 private:
  struct Listener;
  std::shared_ptr<Listener> listener_;
};

}  // namespace slimgrad::detail
