// One call of an operator or of a custom function, as the tape is told of it.
#pragma once

#include <ATen/core/Generator.h>

#include <functional>

#include "plan/trace.h"
#include "rules/cost.h"
#include "rules/op_rule.h"

namespace slimgrad::detail {

using SavedId = int32_t;

/// What was found out about a call into code that we can't see. See Note [Code that we can't see].
struct OpaqueCall {
  /// Runs it again: replaces the arguments on the stack with the results. Null if it must not run twice.
  std::function<void(torch::jit::Stack&)> rerun;
  /// Whether the call allocated a storage, rather than finding it somewhere.
  std::function<bool(const c10::Storage&)> has_made;
  /// If it drew from the default generator: that generator as it was before.
  at::Generator generator;
  /// Of the operators that were seen inside it.
  Cost cost;
  /// Whether `torch.empty` gave it zeros, so that padding which it never writes is the same in a second run.
  bool allocates_zeros = false;
};

/// Made by `Tape::prepare`, and ended by `commit` or `abandon`.
struct Call {
  const OpRule& rule;
  const c10::OperatorHandle* op;  ///< Null for a custom function.
  c10::SmallVector<c10::IValue, 9> arguments;

  // The caller fills these in before `commit`.
  /// For a random operator: `arguments` has a generator in the state before the draw.
  bool has_private_generator = false;
  const OpaqueCall* opaque = nullptr;
  std::string_view not_replayable_reason;
  bool begins_checkpoint = false;
  /// The storages that another saved-tensor hook packed during the call.
  c10::SmallVector<c10::StorageImpl*, 2> saved_elsewhere;

  // The tape fills these in.
  bool has_saved = false;
  int64_t bytes_saved_elsewhere = 0;  ///< Of those in `saved_elsewhere` that no earlier call had.
  /// For an in-place operator: the value that it writes over, and the saved tensors that were views of that value.
  plan::ValueId overwritten = plan::kNone;
  c10::SmallVector<SavedId, 2> detached_saves;
};

}  // namespace slimgrad::detail
