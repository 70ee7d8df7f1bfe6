// What the tape needs to know of an operator, worked out once from its schema and its name.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>

#include "ops/substitutes.h"
#include "tape/replay_list.h"

namespace slimgrad::detail {

/// What one of our operators saves in a smaller form than PyTorch's.
enum class Compacts { kMask, kIndices };

struct OperatorInfo {
  std::string name;  ///< Without "aten::".
  /// PyTorch's or ours. An extension may keep pointers to what it returns.
  bool builtin = false;
  bool view = false;
  /// Set for the operators on the replay list.
  std::optional<Work> work;
  /// A listed operator that writes its first argument, and whether it does so without reading it.
  bool in_place = false;
  bool fills = false;
  /// The other arguments that it may write, whether or not its schema says so.
  std::vector<size_t> written;
  /// The flag under which batch norm writes its running statistics, on which its results then don't depend.
  std::optional<size_t> written_if;
  std::optional<size_t> generator;
  std::optional<size_t> dropout_probability;
  Substitute substitute = nullptr;
  std::optional<Compacts> compacts;
  /// It saves its first argument, which the operator that it replaces doesn't.
  bool borrows_input = false;

  [[nodiscard]] c10::ArrayRef<size_t> written_by(c10::ArrayRef<c10::IValue> arguments) const;
};

/// The result lives as long as the process.
const OperatorInfo& info_of(const c10::OperatorHandle& op);

/// Whether a call only leads to other operators, which are the ones to record.
bool decomposes(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

/// Whether a call is the note that FSDP leaves for the profiler when a block ends. Nothing else tells in forward that
/// backward will free the block's weights.
bool ends_sharded_block(const OperatorInfo& info, c10::ArrayRef<c10::IValue> arguments);

}  // namespace slimgrad::detail
