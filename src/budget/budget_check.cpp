#include "budget/budget_check.h"

#include "memory/limit.h"
#include "plan/liveness.h"
#include "plan/planner.h"
#include "torch/autograd_state.h"

namespace slimgrad {

BudgetError::BudgetError(std::string message, int64_t needed_bytes)
    : c10::OutOfMemoryError({__func__, __FILE__, __LINE__}, std::move(message)), needed_bytes(needed_bytes) {}

namespace detail {
namespace {

// On top of the least budget by the estimates, since they are estimates.
constexpr double kSpareShare = 1.0 / 16;
constexpr double kSpareShareIfSure = 1.0 / 64;
constexpr double kSpareShareAtPlainsPeak = 1.0 / 1024;
constexpr double kGrowthWithTiles = 1;  // a larger budget gets larger tiles, which take up to half of what is added
constexpr double kMostShareOfMoreResults = 1.0 / 4;  // a model whose result is most of the step is seldom called twice

/// While it lives, forecasts leave out what the program is about to let go of.
class AsBackwardBegins {
 public:
  AsBackwardBegins(Tape& tape, const MemoryProfile& memory) : tape_(tape) {
    if (!is_in_backward()) tape.assume_released(memory.values_about_to_leave(tape));
  }
  ~AsBackwardBegins() { tape_.assume_released({}); }
  AsBackwardBegins(const AsBackwardBegins&) = delete;
  AsBackwardBegins& operator=(const AsBackwardBegins&) = delete;

 private:
  Tape& tape_;
};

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

int64_t find_needed_bytes(Tape& tape, MemoryProfile& memory, const ScopeOptions& options) {
  const int64_t budget_bytes = tape.goal().budget_bytes;
  // The step is lost anyway, so its probes may go beyond a budget, but not beyond a limit or the device's memory.
  // A node that backward is running holds its own lock.
  const bool is_measured =
      !is_in_backward() &&
      memory.probe_all(tape, options.limit_bytes ? budget_bytes : budget_under_limit(tape.device(), std::nullopt));
  const MemoryProfile::Unknowns unknowns = memory.estimate_backward(tape, MemoryProfile::Outlook::kSafe);
  const auto with_spare = [](int64_t bytes, double share) { return bytes + plan::share_of(bytes, share) + 1; };
  const int64_t least_bytes = plan::least_first_budget(tape.trace(), tape.goal());
  // An accelerator's allocator rounds, and a limit counts more than tensors. A budget that should have worked is a sign
  // of something else that the forecast doesn't know.
  const bool is_sure = is_measured && tape.device().is_cpu() && !options.limit_bytes &&
                       unknowns.more_results_bytes == 0 && least_bytes > budget_bytes && !tape.trace().backwards.repeat;
  int64_t bytes = with_spare(std::max(least_bytes, budget_bytes), is_sure ? kSpareShareIfSure : kSpareShare);
  bytes += std::min(unknowns.more_results_bytes, plan::share_of(bytes, kMostShareOfMoreResults)) +
           unknowns.waiting_gradient_bytes;
  const int64_t plain_bytes = with_spare(plan::peak_without_evictions(tape.trace()), kSpareShareAtPlainsPeak);
  return plain_bytes > budget_bytes ? std::min(bytes, plain_bytes) : bytes;
}

}  // namespace

bool may_fit_budget(Tape& tape, MemoryProfile& memory, bool forward_counts, bool has_trained, bool may_run_kernels) {
  if (forward_counts && !forward_fits(tape, memory)) return false;
  if (!tape.is_budget_check_due()) return true;
  const auto fits_as_it_is = [&] {
    memory.estimate_backward(tape, has_trained ? MemoryProfile::Outlook::kLeast : MemoryProfile::Outlook::kInputsAlone);
    return tape.backward_fits();
  };
  const auto catches_up = [&] { return may_run_kernels && tape.catch_up(); };
  // A node that is running holds its own lock, so none can be probed.
  if (is_in_backward()) return fits_as_it_is() || catches_up();
  const bool has_probed_all = !may_run_kernels || memory.probe_stopped(tape);
  if (fits_as_it_is()) return true;
  const AsBackwardBegins assumed(tape, memory);
  if ((!tape.trace().leaving.empty() && fits_as_it_is()) || catches_up()) return true;
  if (has_probed_all) return false;
  tape.evict_unsaved();  // or the step might be refused for a guess
  memory.probe_all(tape, tape.goal().budget_bytes);
  return fits_as_it_is() || catches_up();
}

BudgetError budget_error(Tape& tape, MemoryProfile& memory, std::span<const ModulePath> modules,
                         const ScopeOptions& options) {
  const int64_t budget_bytes = tape.goal().budget_bytes;
  const AsBackwardBegins assumed(tape, memory);
  int64_t needed_bytes = find_needed_bytes(tape, memory, options);
  std::string tiles_advice;
  if (!options.exact) {
    needed_bytes =
        parse_bytes(format_bytes(needed_bytes + plan::share_of(needed_bytes - budget_bytes, kGrowthWithTiles)));
  } else if (const auto bytes = least_tiled_budget(tape.trace(), memory.tile_roles(), needed_bytes)) {
    tiles_advice = c10::str(" With exact=False, which computes wide tensors in tiles, a budget of about ",
                            format_bytes(*bytes), " would do.");
  }
  const int64_t loss_count = memory.estimate_backward(tape, MemoryProfile::Outlook::kLeast).loss_count;
  const std::string losses_advice = tape.trace().backwards.repeat
                                        ? c10::str(" Forward ended on ", loss_count,
                                                   " losses, and each is taken to get its own backward. If they get "
                                                   "one together, sum them inside the scope.")
                                        : "";
  const std::string bottleneck =
      describe_bottleneck(tape, modules) + (tape.device().is_cpu() ? "" : " on " + tape.device().str());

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
               ", or lower the batch size.", losses_advice, tiles_advice),
      needed_bytes);
}

}  // namespace detail
}  // namespace slimgrad
