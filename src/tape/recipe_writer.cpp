#include "tape/recipe_writer.h"

#include <c10/util/accumulate.h>
#include <slimgrad/bytes.h>

#include <algorithm>

#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

// An operator's external inputs are copied if they are smaller than its outputs, up to this size or this share of them.
constexpr int64_t kSmallCopyBytes = 64_KiB;
constexpr double kCopiedShare = 0.25;
constexpr double kTinyShare = 1.0 / 32;

struct TensorInput {
  const at::Tensor& tensor;
  bool is_read;
  bool is_scratch;
  bool is_weight;
};

template <typename Visit>
void for_each_input(const Call& call, const Visit& visit) {
  const OpRule& rule = call.rule;
  const auto written = rule.is_in_place ? c10::ArrayRef<size_t>() : rule.written_by(call.arguments);
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const bool is_scratch = std::ranges::find(written, i) != written.end();
    const bool is_read = !is_scratch && (i >= rule.uses.size() || rule.uses[i] != ArgumentUse::kShapeOnly);
    for_each_tensor(call.arguments[i], [&](const at::Tensor& tensor) {
      visit(TensorInput{tensor, is_read && tensor.numel() > 0, is_scratch, rule.weight == i || !rule.is_builtin});
    });
  }
}

}  // namespace

bool has_gaps(const View& view) {
  const auto element_bytes = static_cast<int64_t>(c10::elementSize(view.dtype()));
  return view.begin_byte() + view.span_bytes() > c10::multiply_integers(view.sizes()) * element_bytes;
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && bytes_of(tensor) == bytes_of(tensor.storage());
}

RecipeWriter::RecipeWriter(const ValueTable& values, const plan::Trace& trace, const LiveStorages& storages,
                           ExternalInputs& inputs, c10::Device device)
    : values_(values),
      trace_(trace),
      storages_(storages),
      inputs_(inputs),
      device_(device),
      at_start_{KernelState::current(device.type())} {}

NewValues RecipeWriter::find_new_values(const Call& call, Arguments results) const {
  NewValues outputs;
  if (!call.rule.is_builtin && call.opaque == nullptr) return outputs;
  const auto is_new = [&](const at::Tensor& result) {
    const c10::Storage& storage = result.storage();
    if (storage.nbytes() == 0 || !can_watch_writes(*storage_of(storage))) return false;
    if (call.opaque == nullptr ? !storage.resizable() : !call.opaque->has_made(storage)) return false;
    if (call.opaque != nullptr && inputs_.knows(storage_of(storage))) return false;
    if (storages_.find(storage_of(storage)) != plan::kNone) return false;  // an operator inside the call made it
    // Some operators return a view although their schema doesn't say so.
    bool is_alias =
        std::ranges::any_of(outputs.storages, [&](const auto& other) { return other.is_alias_of(storage); });
    for_each_tensor(call.arguments, [&](const at::Tensor& input) { is_alias = is_alias || input.is_alias_of(result); });
    return !is_alias;
  };
  size_t position = 0;
  for_each_tensor(results, [&](const at::Tensor& result) {
    const size_t here = position++;
    if (!is_plain(result) || result.device() != device_ || here >= call.rule.first_state_result) return;
    if ((here != 0 || call.overwritten == plan::kNone) && !is_new(result)) return;
    outputs.storages.push_back(result.storage());
    outputs.records.push_back({here, View(result), bytes_of(result.storage())});
  });
  return outputs;
}

// Without a budget, a value that nobody saves isn't held for replays. If one is tiny but costly to recompute, such as
// an adaptive norm's shift, it is copied, so that the large, cheap results computed from it can be replayed.
plan::ValueId RecipeWriter::value_to_read(const Call& call, const at::Tensor& input) const {
  const plan::ValueId value = storages_.find(storage_of(input));
  if (most_copied_value_bytes_ < 0 || value == plan::kNone) return value;
  if (value == call.overwritten || values_[value].saves > 0 || values_[value].is_uninitialised) return value;
  const plan::Op& producer = trace_.ops[trace_.values[value].producer];
  const bool is_costly = !producer.replayable || producer.compute_bound;
  return is_costly && View(input).span_bytes() <= most_copied_value_bytes_ ? plan::kNone : value;
}

std::string_view RecipeWriter::check_call(const Call& call) const {
  if (!call.not_replayable_reason.empty()) return call.not_replayable_reason;
  if (call.opaque != nullptr) {
    if (!call.opaque->rerun) return "its code may have side effects, so it is never run twice";
  } else if (call.rule.draws_in(call.arguments) && !call.has_private_generator) {
    return "its operator draws from the global generator";
  }
  return call.rule.not_replayable_reason(call.arguments, device_);
}

std::string_view RecipeWriter::check_inputs(const Call& call, int64_t output_bytes,
                                            std::optional<int64_t> freed_bytes) {
  std::string_view reason;
  int64_t copy_bytes = 0;
  int64_t served_bytes = output_bytes;
  for_each_input(call, [&](const TensorInput& input) {
    if (!input.is_read) return;
    const at::Tensor& tensor = input.tensor;
    const plan::ValueId value = value_to_read(call, tensor);
    if (value == plan::kNone) {
      const auto bytes = inputs_.copy_bytes(tensor, input.is_weight);
      if (!bytes) reason = "one of its inputs can't be copied";
      copy_bytes += bytes.value_or(0);
      // One copy serves every operator that reads the same bytes, so those that went without count too.
      if (bytes > 0) served_bytes = std::max(served_bytes, blocked_bytes_[storage_of(tensor)] += output_bytes);
    } else if (values_[value].is_uninitialised &&
               !(call.rule.overwrites_all(call.arguments) && tensor.is_same(call.arguments[0].toTensor()))) {
      reason = "it was computed from uninitialised memory";
    } else if (bytes_of(tensor.storage()) != trace_.values[value].bytes) {
      reason = "one of its inputs was resized";
    }
  });
  if (!reason.empty() || copy_bytes == 0) return reason;

  // Without a budget the peak must not rise, so copies may take only half of what has been freed.
  const bool is_paid = !freed_bytes || copied_bytes_ + copy_bytes <= *freed_bytes / 2;
  const bool is_small = (copy_bytes <= kSmallCopyBytes && copy_bytes < output_bytes) ||
                        static_cast<double>(copy_bytes) <= kCopiedShare * static_cast<double>(served_bytes);
  if (!is_small || !is_paid) return "one of its inputs is large, and the program is free to change it before backward";
  for_each_tensor(call.arguments, [&](const at::Tensor& input) { blocked_bytes_.erase(storage_of(input)); });
  copied_bytes_ += copy_bytes;
  return {};
}

Recipe RecipeWriter::record(const Call& call, const NewValues& outputs, std::vector<plan::ValueId>& inputs) {
  RecordedCall& recorded = calls_.emplace_back(call, device_, context_, arena_);
  recorded.outputs = outputs.records;
  inputs.reserve(call.arguments.size());
  for_each_input(call, [&](const TensorInput& input) {
    const plan::ValueId value = value_to_read(call, input.tensor);
    const bool is_needed = input.is_read || (value != plan::kNone && value == call.overwritten);
    const TensorArgument& argument = recorded.tensors.emplace_back(
        is_needed && value == plan::kNone
            ? inputs_.argument(input.tensor, input.is_weight)
            : TensorArgument{View(input.tensor), is_needed ? value : plan::kNone, {}, input.is_scratch});
    if (argument.value != plan::kNone) inputs.push_back(argument.value);
  });
  recorded.first_output = static_cast<plan::ValueId>(trace_.values.size());
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
  return std::cref(recorded);
}

ValueTable::Operator RecipeWriter::write(const Call& call, Arguments results, const NewValues& outputs,
                                         std::optional<int64_t> freed_bytes, plan::Op& op) {
  const std::string_view name = call.rule.name;
  if (outputs.storages.empty()) return {name, {}, "it made no new tensor"};
  const Cost cost = cost_of(call.rule, call.arguments, results, device_);
  op.seconds = cost.seconds + (call.opaque != nullptr ? call.opaque->cost.seconds : 0);
  op.compute_bound = cost.compute_bound;
  op.is_matrix_product = call.rule.work == Work::kProduct;
  if (freed_bytes && op.compute_bound && !op.is_matrix_product)
    return {name, {}, "recomputing it takes time, and there is no budget"};
  if (const auto reason = check_call(call); !reason.empty()) return {name, {}, reason};
  if (call.rule.work == Work::kAllocation) {
    return {name, [bytes = outputs.records[0].bytes, device = device_](ValueLookup) -> Storages {
              return {allocate_storage(bytes, device)};
            }};
  }

  if (const auto state = KernelState::current(device_.type()); !context_ || state != context_->state) {
    context_ = std::make_shared<const ReplayContext>(ReplayContext{state, at_start_.concurrency});
  }
  if (!context_->state.has_process_settings_of(at_start_.state) && at_start_.concurrency.has_seen_other_threads()) {
    return {name, {}, "a replay would have to change the process's settings under other threads"};
  }
  const bool may_copy_values = freed_bytes && !op.compute_bound && !call.has_saved;
  most_copied_value_bytes_ =
      may_copy_values ? static_cast<int64_t>(kTinyShare * static_cast<double>(outputs.records[0].bytes)) : -1;
  int64_t output_bytes = outputs.records[0].bytes;
  if (call.opaque != nullptr) {  // most of what such a call makes is what it saves
    for (size_t i = 1; i < outputs.records.size(); ++i) output_bytes += outputs.records[i].bytes;
  }
  if (const auto reason = check_inputs(call, output_bytes, freed_bytes); !reason.empty()) {
    return {name, {}, reason};
  }
  op.overwrites = call.overwritten;
  const bool can_write_elsewhere = call.rule.out_form && covers_storage(call.arguments[0].toTensor());
  return {name, record(call, outputs, op.inputs), {}, can_write_elsewhere};
}

}  // namespace slimgrad::detail
