// What paging does alike on the CPU and on an accelerator.
#pragma once

#include "paging/place.h"
#include "torch/operand_watch.h"

namespace slimgrad::detail {

/// Keeps the tensors that it manages out of one device's memory, as far as the limit requires. There is one for each
/// device, and it is never destroyed. Any thread may call it. Every tensor that it is given `is_large`.
class Pager {
 public:
  virtual ~Pager() = default;

  static Pager& of(c10::Device device);

  /// From now on `tensor` may be sent to `place`. Returns false if its memory is someone else's.
  virtual bool manage(const at::Tensor& tensor, const std::shared_ptr<Place>& place) = 0;
  /// Where `tensor` may be sent, or null if it isn't managed or has nowhere to go.
  virtual std::shared_ptr<Place> destination_of(const at::Tensor& tensor) = 0;
  /// Manages the gradient of `leaf`, if it manages `leaf`.
  virtual void manage_gradient(const at::Tensor& leaf) = 0;
  /// Sends an operator's result to `place` at once.
  virtual void give_birth(const at::Tensor& result, OperandListener::Result kind, bool is_nested,
                          const std::shared_ptr<Place>& place) = 0;

  /// Brings the operands of a kernel into memory, and keeps them there while the result lives.
  virtual std::unique_ptr<OperandListener::Use> use(const Kernel& kernel) = 0;

  /// The bytes in memory that `place` manages, and that have no home yet.
  virtual int64_t homeless_bytes(const Place& place) = 0;
  /// Tells each place how many of its bytes are out of memory.
  virtual void report() = 0;
  /// Whether anything may be out of memory.
  [[nodiscard]] virtual bool has_homes() const = 0;
  /// Whether a limit counts what is managed as free memory.
  [[nodiscard]] virtual bool counts_as_free() const = 0;

  /// A step of a model or of an optimiser begins, under a limit that leaves `room_bytes` if all that is managed goes.
  /// It will make `coming_bytes` of tensors that are managed too.
  virtual void expect(int64_t room_bytes, int64_t coming_bytes, const std::shared_ptr<Place>& place) = 0;
};

/// `Pager::destination_of` for any tensor, once its device has begun to page. It makes no pager.
std::shared_ptr<Place> place_of(const at::Tensor& tensor);

/// Makes operators come to the pagers while it lives, and their lists come in parts.
class OperatorsWatched;
std::shared_ptr<OperatorsWatched> watch_operators();

/// Whether tensors are being born in a place: see `Births`.
bool are_births_on();

}  // namespace slimgrad::detail
