#include "scope/forward_undo.h"

#include <ATen/Context.h>

#include "replay/generators.h"
#include "scope/call_monitor.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kMostBytesAlwaysCopied = 64_KiB;
constexpr int64_t kMostCopiedBytes = 32_MiB;

}  // namespace

// The copies are records of the scope's, in host memory. Only an accelerator's small ones stay where they are, since
// the host would have to wait for each.
void ForwardUndo::before_write(const at::Tensor& tensor, bool is_known) {
  if (!is_plain(tensor) || new_storages_.count(storage_of(tensor)) > 0) return;
  const int64_t bytes = bytes_of(tensor);
  const bool is_small = bytes <= kMostBytesAlwaysCopied;
  const std::scoped_lock lock(mutex_);
  if (log_.has_contents_of(tensor)) return;
  if ((is_known && !is_small) || copied_bytes_ + bytes > kMostCopiedBytes) {
    uncopied_bytes_ += bytes;
    return;
  }
  copied_bytes_ += bytes;
  log_.record_data(tensor);
  log_.record_version(tensor);
  if (c10::GradMode::is_enabled() && tensor.is_floating_point()) log_.record_history(tensor);
  if (is_small && !tensor.is_cpu()) return log_.record_contents(tensor);
  const OwnOperatorsGuard own;
  log_.record_contents(tensor, flat_view(allocate_record_storage(bytes), tensor.scalar_type()).view(tensor.sizes()));
}

void ForwardUndo::around(const OperatorCall& call, const OpRule& rule, bool is_known, c10::function_ref<void()> run) {
  const Arguments arguments = call.arguments();
  // An extension may draw without saying so.
  if (!std::exchange(has_started_, true) || rule.draws) {
    const std::scoped_lock lock(mutex_);
    log_.record_generator(at::globalContext().defaultGenerator(at::kCPU));
    if (rule.draws) log_.record_generator(generator_of_call(arguments));
  }
  if (call.announces_assignment()) before_write(arguments[0].toTensor(), is_known);
  for (const size_t index : rule.written_by(arguments)) {
    // A compiled graph's `out` arguments are its own buffers, and a list of them is FSDP unpacking gathered weights.
    const bool is_scratch = rule.uses[index] == ArgumentUse::kShapeOnly &&
                            (CallMonitor::is_in_unrecorded_call() || arguments[index].isTensorList());
    if (!is_scratch) for_each_tensor(arguments[index], [&](const at::Tensor& old) { before_write(old, is_known); });
  }
  if (rule.is_view && !call.decomposes()) return run();

  c10::SmallVector<const c10::StorageImpl*, 8> inputs;
  for_each_tensor(arguments, [&](const at::Tensor& input) {
    if (input.has_storage() && is_plain(input)) inputs.push_back(storage_of(input));
  });
  run();
  for_each_tensor(call.results(), [&](const at::Tensor& result) {
    if (is_plain(result) && std::ranges::find(inputs, storage_of(result)) == inputs.end()) {
      new_storages_.insert(storage_of(result));
    }
  });
}

BudgetError ForwardUndo::undo(const BudgetError& error) {
  const std::scoped_lock lock(mutex_);
  log_.rewind_generators(nullptr);
  log_.rewind_tensors(nullptr);
  if (uncopied_bytes_ == 0) return error;
  return {c10::str(error.what(), " The refused forward also wrote ", format_bytes(uncopied_bytes_),
                   " of older tensors in place, which was too much to copy. Restore them before you try again."),
          error.needed_bytes};
}

}  // namespace slimgrad::detail
