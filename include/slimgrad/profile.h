// Where a step's memory goes, what each budget would cost, and the largest batch that fits.
#pragma once

#include <slimgrad/scope.h>

#include <filesystem>
#include <utility>
#include <vector>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace slimgrad {
namespace detail {

/// What a Profile says that its fields don't determine.
struct ProfileWords {
  std::string preface;
  std::string subject = "The step";
  bool is_estimate = false;  ///< The step ran at the least budget, and its figures are estimates for plain PyTorch.
  std::string advice;
};

}  // namespace detail

/// What `profile` found. It prints as a short table.
struct Profile {
  enum class Phase { kForward, kBackward, kOptimizer };

  /// The most that was live during one operator, or one node of backward, beside weights and optimiser state.
  struct Moment {
    double seconds;  ///< When it ended.
    Phase phase;
    int64_t gradient_bytes;
    int64_t activation_bytes;
  };

  /// A tensor that plain PyTorch saves for backward, and what the step's scope did with it. Where the step has no
  /// scope, that is what one did at the least budget.
  struct SavedTensor {
    std::string module;
    std::string made_by;
    std::string type;  ///< Such as "Float[16, 64]".
    int64_t bytes;
    std::string treatment;  ///< "kept", "recomputed" and so on.
    std::string reason;
  };

  /// The step under `Scope({.budget_bytes = budget_bytes})`, once that has seen it before.
  struct Forecast {
    std::optional<int64_t> budget_bytes;
    int64_t peak_bytes;  ///< Of forward and backward.
    double seconds;      ///< Of the whole step.
  };

  /// Names with their bytes, the largest first.
  using Totals = std::vector<std::pair<std::string, int64_t>>;

  /// The most tensor bytes that the step held above its start.
  int64_t peak_bytes = 0;
  /// The most that the process held in all: resident memory on the CPU, and what is reserved on an accelerator.
  int64_t resident_bytes = 0;
  double seconds = 0;
  bool has_scope = false;

  /// What is live when their sum is highest. Activations include temporaries.
  int64_t weight_bytes = 0;
  int64_t optimizer_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t activation_bytes = 0;
  Phase peak_phase = Phase::kForward;

  std::vector<Moment> timeline;
  std::vector<SavedTensor> saved;  ///< The largest first.
  /// With no budget, then with falling budgets, then with kMinBudget. Empty if no backward was seen.
  std::vector<Forecast> forecasts;
  detail::ProfileWords words;

  [[nodiscard]] Totals saved_by_module() const;
  [[nodiscard]] Totals saved_by_operator() const;

  /// A sentence or two on whether a budget can help, and then the line to type.
  [[nodiscard]] std::string advice() const { return words.advice; }

  /// Writes one page that needs no other file, no script and no network.
  void save_html(const std::filesystem::path& path) const;
};

std::ostream& operator<<(std::ostream& out, const Profile& profile);

struct ProfileOptions {
  /// Without these, what was live before the step isn't counted, and a trial run can't restore the optimiser's
  /// step counts or the gradients that the step clears. The state of LibTorch's own optimisers is known.
  /// Where the step has no Label, a saved tensor is named after the module of `model` whose weights were used last.
  const torch::nn::Module* model = nullptr;
  const torch::optim::Optimizer* optimizer = nullptr;
  /// By default the model's, or else the current accelerator if it is in use, or else the CPU.
  std::optional<c10::Device> device = std::nullopt;
};

/// Measures `step`, which runs forward and backward and may use scopes and an optimiser. It then calls it again, as a
/// trial run to predict from: what that does to tensors, gradients and random state is undone.
Profile profile(const std::function<void()>& step, const ProfileOptions& options = {});

/// Zero where not even one sample fits.
struct LargestBatch {
  int64_t plain = 0;
  int64_t slim = 0;  ///< With forward and the loss in a scope that has the same limit.
};

std::ostream& operator<<(std::ostream& out, const LargestBatch& batch);

/// Predicts the largest batch that keeps the process within `limit_bytes`, which means what it does for a Scope.
/// `make_step(size)` returns a step on a batch of that size. Only small ones are tried, as trial runs.
LargestBatch largest_batch(const std::function<std::function<void()>(int64_t)>& make_step,
                           int64_t limit_bytes = kAutoLimit, std::optional<c10::Device> device = std::nullopt);

/// The same, and the gradients and the optimiser's state of `options` end as they began.
LargestBatch largest_batch(const std::function<std::function<void()>(int64_t)>& make_step, int64_t limit_bytes,
                           const ProfileOptions& options);

}  // namespace slimgrad
