// All that the library knows of an operator. The tables beside this file have a row for each, by family, and the rest
// of a rule follows from the operator's schema. To add an operator, add its name to a row, or add a row.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/operations.h"

namespace slimgrad::detail {

using Arguments = c10::ArrayRef<c10::IValue>;

/// The devices on which an operator repeats bit for bit, so that a scope may replay it.
enum class Devices {
  kNone,
  kCpu,
  kAll,
  kAccelerators,  ///< It has no kernel for the CPU.
};

/// What an operator's time goes into. See rules/cost.h.
enum class Work {
  kUnknown,
  kTraffic,         ///< Reading and writing each element once.
  kTranscendental,  ///< The same, with a polynomial for each.
  kNormalization,   ///< Several passes over the input.
  kWindow,          ///< Pooling, resampling and gathering, which vectorise poorly.
  kSorting,         ///< Sorts and transforms, which take a logarithmic number of passes.
  kProduct,
  kConvolution,
  kAttention,
  kRecurrent,
  kRandom,
  kAllocation,  ///< None: the result is uninitialised.
};

/// How much of a saved tensor an operator's backward, and the backward of that, reads.
enum class Need {
  kShape,   ///< Sizes, strides and type: uninitialised memory can stand in.
  kSign,    ///< Whether each element is positive: zeros and ones can stand in.
  kValues,  ///< All of it.
};

/// How the size of an operator's result follows from its arguments, where it can dwarf them. See
/// rules/allocation_estimate.h.
enum class ResultSize {
  kLikeInputs,
  kResized,
  kConcatenated,
  kLikeIndex,
  kSelectedSlices,
  kIndexed,
  kEmbeddingTable,
  kUnfolded,
  kProduct,
  kConvolved,
};

/// What one of our operators saves in a smaller form than PyTorch's.
enum class Compacts { kNothing, kMask, kIndices };

/// How a part of an operator's result follows from parts of its arguments. See tiles/deferring.h.
enum class Tiles {
  kNever,
  kPointwise,
  kAlongDims,  ///< It needs the whole of the dimensions that its argument `dim` names.
  kSum,        ///< Likewise, and without `dim` it adds up all elements.
  kMean,
  kProduct,
  kReshape,  ///< Its result takes the place of its argument.
  kConcatenation,
  kSelect,
  kIndex,
  kGather,
  kScatterAdd,
  kIndexAdd,
  kElementLoss,
  kClassLoss,
  kDropout,
  kConvolution,
};

/// What a row says of its operators, with all their overloads. The defaults are the rule of an ATen operator that has
/// no row: the operator sweep in the tests shows that those repeat on the CPU.
struct OpFacts {
  Devices repeats_on = Devices::kCpu;
  Work work = Work::kUnknown;
  /// Why this very call doesn't repeat, or nothing.
  std::string_view (*why_not_repeatable)(Arguments arguments, c10::Device device) = nullptr;

  /// The argument that is a weight, if any is.
  std::optional<size_t> weight = std::nullopt;
  /// It looks up a few elements of its first argument, a table.
  bool gathers = false;
  /// It sets its first argument without reading it.
  bool fills = false;
  /// Whether this very call does, for an operator that writes only some elements.
  bool (*fills_in)(Arguments arguments) = nullptr;
  /// It fills from another tensor, as loading a checkpoint does, and not with a constant or random numbers.
  bool copies = false;
  /// It converts its first argument, as autocast does with weights.
  bool casts = false;
  /// It only calls other operators, which are the ones to record, although the dispatcher has a kernel for it.
  bool is_wrapper = false;
  /// It returns a view, although its schema doesn't say so.
  bool is_undeclared_view = false;
  /// The positions of the results that it leaves partly uninitialised, as bits. They get no checksum.
  uint32_t undefined_results = 0;
  /// The results from this position on are state for backward alone, such as seeds, that needn't be the same twice.
  /// They are kept as they are, and a replay's are thrown away.
  size_t first_state_result = std::numeric_limits<size_t>::max();
  /// It drops out with a random state of its own on the device, which no generator can rewind.
  bool has_own_random_state = false;
  /// It works in place, and its overload `out` without the underscore runs the same kernel into other memory.
  bool has_out_form = false;
  /// Replaces the arguments with the results, faster than the operator, given its results after the first. It returns
  /// false, and changes nothing, where the bits might differ.
  bool (*shortcut)(torch::jit::Stack& stack, at::TensorList later_results) = nullptr;

  /// `saved` is the very tensor in `arguments` if it is an input. Null stands for kValues.
  Need (*need)(Arguments arguments, const at::Tensor& saved) = nullptr;
  Compacts compacts = Compacts::kNothing;
  /// It saves its first argument, which the operator that it replaces doesn't, and its backward writes over it.
  bool backward_overwrites_input = false;

  /// What a scope runs in its place, and what `slimgrad::nn::functional` does if that differs.
  Substitute substitute = nullptr;
  Substitute explicit_substitute = nullptr;
  /// The substitute `backward_overwrites_input`, so a scope uses it only on a tensor whose writes it follows.
  bool substitute_overwrites_input = false;
  /// Adds to a substitute's result the checks that PyTorch's operator would make of what it saved.
  void (*check_as_original)(Arguments arguments, const at::Tensor& result) = nullptr;

  ResultSize result_size = ResultSize::kLikeInputs;
};

/// What an operator does with a tensor argument.
enum class ArgumentUse { kShapeOnly, kMayRead, kReads };

struct OpRule : OpFacts {
  std::string name;  ///< Without "aten::".
  /// PyTorch's or ours. Such a kernel writes only what `written_by` says and keeps no pointer, so the mutable pointers
  /// that it takes can be trusted. Many take one just to read.
  bool is_builtin = false;
  bool is_aten = false;
  Tiles tiles = Tiles::kNever;
  bool is_view = false;
  /// It is `detach`, whose result autograd takes for a tensor of its own.
  bool detaches = false;
  /// It marks a range for the profiler, and touches no tensor.
  bool is_profiler_marker = false;
  /// It communicates, prints or takes an object with state, so it must run exactly once.
  bool has_effects = false;
  bool draws = false;
  /// Under `cudnn.benchmark`, its first call with some shapes tries out algorithms.
  bool may_be_tuned = false;
  /// It takes its sizes from the device, which makes the host wait.
  bool waits_for_device = false;
  /// It writes its first argument, returns it, and writes nothing else.
  bool is_in_place = false;
  /// It counts as writing its first argument, and changes only how that looks at its storage, as `t_` does.
  bool changes_only_shape = false;
  std::optional<c10::OperatorHandle> out_form;
  std::optional<size_t> generator;
  std::optional<size_t> dropout_probability;
  std::vector<ArgumentUse> uses;  ///< By argument.

  /// The arguments that a call writes: those that the schema declares, and the running statistics of a norm in
  /// training, which it doesn't.
  [[nodiscard]] c10::ArrayRef<size_t> written_by(Arguments arguments) const;

  /// Whether a call draws random numbers. Attention does only with dropout.
  [[nodiscard]] bool draws_in(Arguments arguments) const;

  /// Whether a call sets every element of its first argument without reading any, provided that it can be replayed.
  [[nodiscard]] bool overwrites_all(Arguments arguments) const {
    return fills || (fills_in != nullptr && fills_in(arguments));
  }

  /// Why a call can't be replayed, whatever is known of its inputs, or nothing if it can.
  [[nodiscard]] std::string_view not_replayable_reason(Arguments arguments, c10::Device device) const;

  /// Whether it only allocates a tensor, and leaves it uninitialised.
  [[nodiscard]] bool only_allocates() const { return work == Work::kAllocation && declared_writes.empty(); }

  [[nodiscard]] bool leaves_undefined(size_t result) const {
    return result < 32 && ((undefined_results >> result) & 1U) != 0;
  }

  [[nodiscard]] Need need_of(Arguments arguments, const at::Tensor& saved) const;

  std::vector<size_t> declared_writes;
  std::vector<size_t> writes_in_training;  ///< With the declared ones.
  std::optional<size_t> training_flag;
};

/// The result lives as long as the process.
const OpRule& rule_of(const c10::OperatorHandle& op);

/// For a custom autograd function, of which nothing is known but its name.
const OpRule& rule_of_function(const std::string& name);

/// The operators that have a row, with their namespaces, and where each is listed as repeating. That is nowhere for a
/// row that only adds to the defaults.
std::map<std::string, Devices> listed_operators();

}  // namespace slimgrad::detail
