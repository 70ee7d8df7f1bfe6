#include "budget/budget_check.h"

#include "memory/limit.h"
#include "plan/planner.h"

namespace slimgrad {

BudgetError::BudgetError(std::string message, int64_t needed_bytes)
    : c10::OutOfMemoryError({__func__, __FILE__, __LINE__}, std::move(message)), needed_bytes(needed_bytes) {}

namespace detail {
namespace {

// On top of the least budget by the estimates, since they are estimates.
constexpr double kSpareShare = 1.0 / 16;

/// "the backward of convolution in layer1.0.conv3 needs 245 MiB at once"
std::string describe_bottleneck(const Tape& tape, std::span<const ModulePath> modules) {
  const plan::Trace& trace = tape.trace();
  std::vector<int64_t> saved_bytes(trace.ops.size());
  for (const plan::Value& value : trace.values) {
    if (value.released == plan::kNever) continue;  // part of the baseline
    for (const plan::OpId op : value.saved_by) saved_bytes[op] += value.bytes;
  }
  int64_t most_bytes = -1;
  std::string culprit;
  for (plan::OpId op = 0; op < std::ssize(trace.ops); ++op) {
    const int64_t forward = trace.ops[op].baseline.forward_bytes;
    const int64_t backward = trace.ops[op].baseline.backward_bytes + saved_bytes[op];
    const bool is_gap = trace.ops[op].outputs.empty() && !culprit.empty();
    if (is_gap || std::max(forward, backward) <= most_bytes) continue;
    most_bytes = std::max(forward, backward);
    culprit = (backward > forward ? "the backward of " : "") + name_in_module(tape.name_of(op), modules[op]);
  }
  return culprit + " needs " + format_bytes(most_bytes) + " at once";
}

// On an accelerator the peak can also be over because a kernel took more than was guessed, which happens only once.
bool forward_fits(const Tape& tape, const MemoryProfile& memory) {
  const int64_t budget_bytes = tape.goal().budget_bytes;
  const auto could_fit = [&](const plan::Op& op) { return op.baseline.forward_bytes <= budget_bytes; };
  return memory.peak_bytes() <= budget_bytes ||
         (!tape.device().is_cpu() && std::ranges::all_of(tape.trace().ops, could_fit));
}

}  // namespace

std::optional<BudgetError> check_budget(Tape& tape, const MemoryProfile& memory, std::span<const ModulePath> modules,
                                        bool forward_counts, const ScopeOptions& options) {
  const int64_t budget_bytes = tape.goal().budget_bytes;
  const bool has_forward_fit = !forward_counts || forward_fits(tape, memory);
  if (has_forward_fit && !tape.is_budget_check_due()) return std::nullopt;
  memory.estimate_backward(tape, MemoryProfile::Outlook::kLeast);
  if (has_forward_fit && tape.backward_fits()) return std::nullopt;

  const std::string bottleneck = describe_bottleneck(tape, modules);
  memory.estimate_backward(tape, MemoryProfile::Outlook::kSafe);
  int64_t needed_bytes = std::max(plan::least_first_budget(tape.trace(), tape.goal()), budget_bytes);
  needed_bytes = parse_bytes(
      format_bytes(needed_bytes + static_cast<int64_t>(kSpareShare * static_cast<double>(needed_bytes)) + 1));

  const auto& limit = options.limit_bytes;
  const bool has_limit = limit.has_value();
  int64_t advised_bytes = needed_bytes;
  if (has_limit) {  // the process may be over it already, and a part of what it leaves is kept free
    const auto stated = limit == kAutoLimit ? std::nullopt : limit;
    advised_bytes = std::max(needed_bytes - budget_bytes,
                             limit_shortfall(tape.device(), stated, needed_bytes, memory.live_bytes()));
  }
  return BudgetError(
      c10::str("slimgrad: a budget of ", format_bytes(budget_bytes),
               has_limit ? ", which is what the limit leaves," : "",
               " is too small, so the step would run out of memory. Apart from what can't be recomputed in good time, ",
               bottleneck, ". Raise the ", has_limit ? "limit by " : "budget to ", format_bytes(advised_bytes),
               ", or lower the batch size."),
      needed_bytes);
}

}  // namespace detail
}  // namespace slimgrad
