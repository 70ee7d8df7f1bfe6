#include "tiles/held_input.h"

#include "torch/graph.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail::tiles {

HeldInput::HeldInput(const at::Tensor& tensor, int64_t most_copied_bytes)
    : expression_(input_expression(tensor)),
      edge_(gradient_edge_of(tensor)),
      most_copied_bytes_(most_copied_bytes),
      original_(tensor.getIntrusivePtr()),
      contents_(tensor.tensor_data()) {}

std::shared_ptr<HeldInput> HeldInput::hold(const at::Tensor& tensor, int64_t most_copied_bytes) {
  std::shared_ptr<HeldInput> held(new HeldInput(tensor, most_copied_bytes));
  held->watch();
  return held;
}

HeldInput::~HeldInput() {
  unwatch_writes(*storage_of(contents_), weak_from_this());
}

void HeldInput::watch() {
  c10::StorageImpl& storage = *storage_of(contents_);
  if (!would_hear_of_writes(storage) || !watch_writes(storage, weak_from_this())) before_write(contents_.storage());
}

void HeldInput::before_write(const c10::Storage& storage) {
  const std::scoped_lock lock(mutex_);
  const View view(contents_);
  if (view.begin_byte() + view.span_bytes() > bytes_of(storage)) return;  // it has been freed: see `tensor`
  if (view.span_bytes() > most_copied_bytes_) {
    before_write_.emplace(contents_);
  } else {
    const c10::InferenceMode as_it_was(contents_.is_inference());
    contents_ = view.shifted(view.begin_byte()).of(copy_storage(storage, view.begin_byte(), view.span_bytes()));
  }
}

at::Tensor HeldInput::tensor() {
  const std::scoped_lock lock(mutex_);
  const View view(contents_);
  const bool has_memory = view.begin_byte() + view.span_bytes() <= bytes_of(contents_.storage());
  TORCH_CHECK(has_memory && (!before_write_ || *before_write_ == Checksum(contents_)),
              "slimgrad: with exact=False, this tensor was never stored, and can no longer be computed: the tensor of "
              "shape ", contents_.sizes(), " that it comes from has been ", has_memory ? "changed" : "freed",
              " since, as a weight is by the optimiser's step. Read it before that, or call slimgrad.keep on it.");
  if (std::exchange(before_write_, std::nullopt)) watch();
  // A scope knows a parameter by the very tensor.
  if (auto impl = original_.lock()) {
    at::Tensor original(std::move(impl));
    if (is_same_view(original, contents_) && gradient_edge_of(original) == edge_) return original;
  }
  return with_history(contents_, edge_);
}

}  // namespace slimgrad::detail::tiles
