// Training within a memory budget, with the gradients of plain PyTorch bit for bit.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/Exception.h>
#include <slimgrad/bytes.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

namespace torch::nn {
class Module;
}  // namespace torch::nn
namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace slimgrad {
namespace detail {
class ScopeState;
class ScopeEntry;
}  // namespace detail

/// As `budget_bytes`: the least that is possible without thrashing. It never throws BudgetError.
inline constexpr int64_t kMinBudget = std::numeric_limits<int64_t>::min();

/// As `limit_bytes`: what the device or the container has.
inline constexpr int64_t kAutoLimit = std::numeric_limits<int64_t>::min() + 1;

/// What becomes of a step that can't stay within its budget or limit.
enum class OnOverflow {
  kRaise,  ///< Its forward throws BudgetError.
  kWarn,   ///< It runs in as little memory as it can, and warns if no earlier step was as far over.
};

struct ScopeOptions {
  /// The most tensor bytes that forward and its backward may hold at once, above what was live when the step began.
  /// With neither this nor a limit, only the savings that cost next to nothing are made.
  std::optional<int64_t> budget_bytes = std::nullopt;
  /// Instead of a budget: the most that the process may hold on the device in all (on the CPU, resident memory).
  std::optional<int64_t> limit_bytes = std::nullopt;
  /// "cpu" (from an accelerator to host memory) or a folder: where a saved tensor may wait, used under a budget
  /// where that is cheaper than recomputing it. Under a limit, what the scope manages may wait there too.
  std::optional<std::string> offload = std::nullopt;
  /// Saved tensors are always checked when they are recomputed. This checks every step on the way too, so that an
  /// error names the first operator that differs.
  bool verify = false;
  OnOverflow on_overflow = OnOverflow::kRaise;
  /// Whether results must have plain PyTorch's bits. Without it, sums may be taken in another order, so a tensor that
  /// is too wide for the budget is computed in tiles and is never whole.
  bool exact = true;
  /// With `offload = "cpu"`: a folder for the weights, gradients and state that host memory has no room for.
  std::optional<std::string> spill_folder = std::nullopt;
};

/// Of one step. Weights and other leaves aren't counted as saved.
struct ScopeStats {
  int64_t peak_bytes = 0;
  /// What plain PyTorch would have saved, and how that splits up by what was done with it.
  int64_t plain_saved_bytes = 0;
  int64_t kept_bytes = 0;
  int64_t dropped_bytes = 0;
  int64_t packed_bytes = 0;
  int64_t recomputed_bytes = 0;
  int64_t offloaded_bytes = 0;
  int64_t over_budget_bytes = 0;
  int64_t recomputed_ops = 0;
  double recompute_seconds = 0;
  /// Of the tensors that were computed in tiles, and were never whole.
  int64_t tiled_bytes = 0;
  /// Of the weights, gradients and optimiser state that were out of memory when memory was fullest.
  int64_t paged_bytes = 0;
  /// Of those that changed in a folder, from the start of the step until the next one's, so with the optimiser's step.
  /// Each tensor counts once. Saved tensors are in `offloaded_bytes`.
  int64_t paged_written_bytes = 0;
};

/// Prints a small table.
std::ostream& operator<<(std::ostream& out, const ScopeStats& stats);

/// Thrown for a budget that can't be met: when forward ends, or under a limit, as soon as forward would pass it.
class BudgetError : public c10::OutOfMemoryError {
 public:
  BudgetError(std::string message, int64_t needed_bytes);

  /// The message alone, without a stack trace.
  [[nodiscard]] const char* what() const noexcept override { return what_without_backtrace(); }

  /// A budget that works. If a limit stopped forward early, it covers only the part that had run.
  int64_t needed_bytes;
};

/// Drops, packs, recomputes or offloads what autograd saves, so that each step stays within a budget. It learns from
/// one step for the next, so keep it for the whole run. A graph may outlive it. Several threads may use it, each for
/// steps of its own. Copies share what has been learned.
class Scope {
 public:
  /// The scope is entered while this lives, on the thread that made it. Any thread may end it.
  class Guard {
   public:
    Guard(Guard&&) noexcept;
    Guard& operator=(Guard&&) = delete;

    /// Calls `leave`, unless an exception is on its way.
    ~Guard() noexcept(false);

    /// Ends forward, and throws BudgetError if the step can't stay within the budget. Call it yourself where a
    /// destructor must not throw, as inside `std::optional`.
    void leave();

    /// Ends a forward that has failed.
    void abandon() noexcept;

   private:
    friend class Scope;
    explicit Guard(std::unique_ptr<detail::ScopeEntry> entry);

    std::unique_ptr<detail::ScopeEntry> entry_;
    int exceptions_at_entry_;
  };

  explicit Scope(const ScopeOptions& options = {});

  [[nodiscard]] Guard enter() const;

  /// Returns `forward()`, run inside the scope. Backward may run inside it or afterwards.
  template <typename Forward>
  std::invoke_result_t<Forward> run(Forward&& forward) const {
    Guard guard = enter();
    if constexpr (std::is_void_v<std::invoke_result_t<Forward>>) {
      std::invoke(std::forward<Forward>(forward));
      guard.leave();
    } else {
      decltype(auto) result = std::invoke(std::forward<Forward>(forward));
      guard.leave();
      return std::forward<decltype(result)>(result);
    }
  }

  /// Under a limit with `offload`, the module's parameters and buffers and their gradients may be paged. The scope
  /// doesn't keep the module alive.
  void manage(const std::shared_ptr<torch::nn::Module>& module) const;

  /// Takes the optimiser's step within the limit. Its weights and state are managed from then on.
  void step(torch::optim::Optimizer& optimizer) const;

  /// Of the last step, or with `worst`, of the one with the highest peak.
  [[nodiscard]] ScopeStats stats(bool worst = false) const;

  /// A table of the last step's saved tensors: where each came from, its size, what was done with it and why.
  [[nodiscard]] std::string explain() const;

  [[nodiscard]] const ScopeOptions& options() const;

 private:
  friend class detail::ScopeState;
  std::shared_ptr<detail::ScopeState> state_;
};

/// Leaves `tensor` and its views to plain PyTorch: it is never dropped, packed, recomputed or offloaded. Returns it.
at::Tensor keep(const at::Tensor& tensor);

/// While it lives, this thread's operators run as in plain PyTorch. Their memory still counts against the budget.
class Paused {
 public:
  Paused();
  ~Paused();
  Paused(const Paused&) = delete;
  Paused& operator=(const Paused&) = delete;

 private:
  std::shared_ptr<std::atomic<int>> pauses_;  // of the thread that made it, which needn't be the one that ends it
};

/// `auto guard = slimgrad::paused();`
[[nodiscard]] inline Paused paused() {
  return {};
}

/// While it lives, `explain` and BudgetError place this thread's operators in `name`. Nested labels join with dots.
class Label {
 public:
  explicit Label(const std::string& name);
  ~Label();
  Label(const Label&) = delete;
  Label& operator=(const Label&) = delete;

 private:
  std::shared_ptr<const std::string> outer_;
};

}  // namespace slimgrad
