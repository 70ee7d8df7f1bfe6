// Whether a call can be replayed, and if so, its recipe.
#pragma once

#include <deque>

#include "tape/external_inputs.h"
#include "tape/live_storages.h"

namespace slimgrad::detail {

/// The results of a call that become values: each new storage, and the one that an in-place operator wrote.
struct NewValues {
  Storages storages;
  c10::SmallVector<RecordedCall::Output, 1> records;
};

/// Part of a Tape.
class RecipeWriter {
 public:
  RecipeWriter(const ValueTable& values, const plan::Trace& trace, const LiveStorages& storages, ExternalInputs& inputs,
               c10::Device device);

  [[nodiscard]] NewValues find_new_values(const Call& call, Arguments results) const;

  /// Fills in the cost and the inputs of `op`, and returns its recipe or the reason for having none. Without a budget,
  /// `freed_bytes` is what has been evicted or packed so far.
  ValueTable::Operator write(const Call& call, Arguments results, const NewValues& outputs,
                             std::optional<int64_t> freed_bytes, plan::Op& op);

 private:
  [[nodiscard]] std::string_view check_call(const Call& call) const;
  [[nodiscard]] plan::ValueId value_to_read(const Call& call, const at::Tensor& input) const;
  std::string_view check_inputs(const Call& call, int64_t output_bytes, std::optional<int64_t> freed_bytes);
  Recipe record(const Call& call, const NewValues& outputs, std::vector<plan::ValueId>& inputs);

  const ValueTable& values_;
  const plan::Trace& trace_;
  const LiveStorages& storages_;
  ExternalInputs& inputs_;
  c10::Device device_;
  // A step's records die together, and an allocation for each would be a good part of what recording costs.
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::deque<RecordedCall> calls_{&arena_};
  const ReplayContext at_start_;
  std::shared_ptr<const ReplayContext> context_;
  /// For an input that wasn't worth a copy: the outputs that couldn't be replayed for want of it. Keys may be reused,
  /// so it is only a hint.
  ska::flat_hash_map<const c10::StorageImpl*, int64_t> blocked_bytes_;
  int64_t copied_bytes_ = 0;
  int64_t most_copied_value_bytes_ = -1;  // for the call being written
};

/// Whether there are bytes before or between the elements of a view.
bool has_gaps(const View& view);

/// Whether the elements of `tensor` are all the bytes of its storage.
bool covers_storage(const at::Tensor& tensor);

}  // namespace slimgrad::detail
