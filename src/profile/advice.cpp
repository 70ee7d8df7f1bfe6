#include "profile/advice.h"

#include "memory/limit.h"
#include "profile/summary.h"
#include "torch/fmt.h"

namespace slimgrad::detail {
namespace {

// Below this share of the peak, activations aren't worth a budget.
constexpr double kLeastActivationShare = 0.25;
// The suggested budget is the lowest that is at most this much slower than the highest,
constexpr double kMostSlowdown = 1.2;
// and this far above the least, since a forecast is for the very batch and code that were recorded.
constexpr double kBudgetMargin = 1.15;
// Resident memory differs from run to run.
constexpr int64_t kLimitMarginBytes = 32_MiB;
// Offloading is suggested where recomputing leaves more than this share of the peak, and offloading less than this
// share of that.
constexpr double kShareWorthOffloading = 0.6;
// The limit that is suggested for paging leaves this share of weights, gradients and state in memory, or else room for
// this many of the largest weight: its optimiser's step needs the gradient, the state and temporaries at once.
constexpr double kPagedResidentShare = 0.33;
constexpr int64_t kPagedLargestWeights = 10;

int64_t times_factor(int64_t bytes, double factor) {
  return static_cast<int64_t>(factor * static_cast<double>(bytes));
}

/// A scope's options. Of `budget_bytes` and `limit_bytes`, the second is offered as an alternative to the first.
struct Suggestion {
  std::optional<int64_t> budget_bytes;
  int64_t limit_bytes = kAutoLimit;
  std::string_view offload = {};
  bool exact = true;
};

std::string size_to_type(int64_t bytes) {
  std::string text = format_bytes(bytes);
  std::erase(text, ' ');
  return text;
}

std::string line_to_type(const Suggestion& suggestion, const Audience& audience) {
  struct Language {
    const char* size;  // given "budget" or "limit", and the size
    const char* offload;
    const char* inexact;
    const char* line;  // given the options and the script
    const char* comment;
  };
  constexpr std::array<Language, 3> kLanguages{{
      {".{}_bytes = slimgrad::parse_bytes(\"{}\")", ", .offload = \"{}\"", ", .exact = false",
       "slimgrad::Scope scope({{{0}}});", "//"},
      {"{}=\"{}\"", ", offload=\"{}\"", ", exact=False", "model = slimgrad.slim(model, {0})", "#"},
      {"--{} {}", " --offload {}", " --inexact", "slimgrad run {0} {1}", "#"},
  }};
  const Language& language = kLanguages[static_cast<size_t>(audience.kind)];
  const auto size = [&](const char* name, int64_t bytes) {
    return fmt::format(fmt::runtime(language.size), name, size_to_type(bytes));
  };
  std::string others;
  if (!suggestion.offload.empty()) others += fmt::format(fmt::runtime(language.offload), suggestion.offload);
  if (!suggestion.exact) others += language.inexact;
  const std::string with_limit = size("limit", suggestion.limit_bytes) + others;
  const std::string options = suggestion.budget_bytes ? size("budget", *suggestion.budget_bytes) + others : with_limit;
  const std::string line = "\n  " + fmt::format(fmt::runtime(language.line), options, audience.script);
  return suggestion.budget_bytes ? fmt::format("{}  {} or {}", line, language.comment, with_limit) : line;
}

class Adviser {
 public:
  Adviser(const Profile& profile, const Evidence& evidence, const Audience& audience)
      : profile_(profile), evidence_(evidence), audience_(audience) {}

  [[nodiscard]] std::string advise() const {
    const int64_t total = total_bytes(profile_);
    if (evidence_.failed_at_least_budget) {
      return "The model was already at the least budget, so no budget will do. What is left is a smaller batch, or "
             "tiles and a place outside memory:" +
             line_to_type({.offload = offload_target(), .exact = false}, audience_);
    }
    if (evidence_.fatal_peak_bytes && evidence_.forecaster == nullptr) return without_forecasts();
    if (!has_phase(Profile::Phase::kBackward)) return "The step ran no backward, so there is nothing to predict.";
    if (profile_.peak_phase == Profile::Phase::kOptimizer) {
      return "Activations aren't the problem: the peak lies after backward, in the optimiser step, where no budget can "
             "lower it. An optimiser with less state or fewer temporaries can." +
             paging();
    }
    if (share_of(profile_.activation_bytes, total) < kLeastActivationShare) {
      return "Activations aren't the problem: " + format_share(total - profile_.activation_bytes, total) +
             " of the peak is weights, gradients and optimiser state, which no budget can shrink. Try fewer trained "
             "weights, a smaller data type or an optimiser with less state." +
             paging();
    }
    const std::string share = "Activations are " + format_share(profile_.activation_bytes, total) + " of the peak. ";
    if (evidence_.forecaster != nullptr) return share + budget() + offloading() + tiles();
    if (evidence_.growth > 1) return share + without_forecasts();
    return share + "No scope saw them being saved, so there is nothing to predict.";
  }

 private:
  [[nodiscard]] bool has_phase(Profile::Phase phase) const {
    return std::ranges::find(profile_.timeline, phase, &Profile::Moment::phase) != profile_.timeline.end();
  }

  [[nodiscard]] std::string_view offload_target() const { return evidence_.device.is_cpu() ? "./offload" : "cpu"; }

  /// The most that the step holds above its start in the optimiser step, or else of activations alone.
  [[nodiscard]] int64_t most_bytes(bool in_optimizer) const {
    int64_t bytes = 0;
    for (const Profile::Moment& moment : profile_.timeline) {
      if ((moment.phase == Profile::Phase::kOptimizer) != in_optimizer) continue;
      bytes = std::max(bytes, moment.activation_bytes + (in_optimizer ? moment.gradient_bytes : 0));
    }
    return bytes;
  }

  /// The limit under which a step gets `budget_bytes`.
  [[nodiscard]] int64_t limit_for(int64_t budget_bytes) const {
    const double room_per_budget = static_cast<double>(1_GiB) / static_cast<double>(budget_in_room(1_GiB));
    return evidence_.resting_limit_bytes + times_factor(budget_bytes, room_per_budget) + kLimitMarginBytes;
  }

  [[nodiscard]] Suggestion suggest(int64_t budget_bytes) const {
    return {as_printed(budget_bytes), limit_for(std::max(budget_bytes, most_bytes(/*in_optimizer=*/true)))};
  }

  [[nodiscard]] int64_t with_margin(int64_t least_bytes) const {
    return times_factor(least_bytes, kBudgetMargin * evidence_.growth);
  }

  [[nodiscard]] std::string without_forecasts() const {
    return "No step of this size was recorded to predict from. To use as little memory as possible, or what there is:" +
           line_to_type({.budget_bytes = kMinBudget}, audience_);
  }

  [[nodiscard]] std::string budget() const {
    const std::vector<Profile::Forecast>& forecasts = profile_.forecasts;
    int64_t budget_bytes = 0;
    for (const Profile::Forecast& forecast : std::span(forecasts).subspan(1, forecasts.size() - 2)) {
      const bool is_too_high = evidence_.fatal_peak_bytes && 2 * budget_bytes > *evidence_.fatal_peak_bytes;
      if (is_too_high || forecast.seconds <= kMostSlowdown * forecasts[1].seconds) {
        budget_bytes = forecast.budget_bytes.value_or(0);
      }
    }
    const Suggestion suggestion = suggest(std::max(budget_bytes, with_margin(evidence_.forecaster->least_budget())));
    if (!profile_.has_scope && !evidence_.fatal_peak_bytes && suggestion.budget_bytes > profile_.peak_bytes) {
      return "No budget lowers it by much, since one operator's tensors set it." +
             std::string(audience_.kind == Audience::Kind::kCommand
                             ? " If that is a loss outside the model, put a slimgrad.Scope around both."
                             : "");
    }
    const Profile::Forecast forecast = evidence_.forecaster->at(suggestion.budget_bytes);
    return fmt::format("The least that forward and backward can do with is {}, at {} the time.\nFor {}, at {}{}:",
                       format_bytes(forecasts.back().peak_bytes), time_ratio(profile_, forecasts.back()),
                       format_bytes(suggestion.budget_bytes.value_or(0)), time_ratio(profile_, forecast),
                       audience_.kind == Audience::Kind::kPython
                           ? " (a large loss outside the model needs a slimgrad.Scope around both)"
                           : "") +
           line_to_type(suggestion, audience_);
  }

  [[nodiscard]] std::string offloading() const {
    const int64_t least_bytes = evidence_.forecaster->least_budget();
    if (least_bytes < times_factor(evidence_.recorded->plain_peak_bytes(), kShareWorthOffloading)) return "";
    const int64_t budget_bytes = with_margin(evidence_.forecaster->least_budget_with_offload());
    if (budget_bytes > times_factor(least_bytes, kShareWorthOffloading)) return "";
    Suggestion suggestion = suggest(budget_bytes);
    suggestion.offload = offload_target();
    return "\nMuch of what is saved can't be recomputed, but it can wait elsewhere:" +
           line_to_type(suggestion, audience_);
  }

  [[nodiscard]] std::string tiles() const {
    const std::optional<int64_t> least_bytes = evidence_.forecaster->least_budget_with_tiles();
    if (!least_bytes) return "";
    Suggestion suggestion = suggest(with_margin(*least_bytes));
    suggestion.exact = false;
    return "\nA few wide tensors set that least. In tiles, which change the rounding, they are never whole:" +
           line_to_type(suggestion, audience_);
  }

  [[nodiscard]] std::string paging() const {
    Suggestion suggestion{.offload = offload_target()};
    if (const ObservedStep* const recorded = evidence_.recorded; recorded != nullptr && profile_.weight_bytes > 0) {
      const int64_t resting_bytes = profile_.weight_bytes + profile_.optimizer_bytes;
      const int64_t pageable_bytes = resting_bytes + profile_.gradient_bytes;
      const int64_t resident_bytes = std::max(times_factor(pageable_bytes, kPagedResidentShare),
                                              kPagedLargestWeights * recorded->largest_weight_bytes);
      const int64_t activation_bytes = most_bytes(/*in_optimizer=*/false);
      const int64_t limit_bytes = limit_for(resident_bytes + activation_bytes) - resting_bytes;
      if (limit_bytes < evidence_.resting_limit_bytes + profile_.peak_bytes) suggestion.limit_bytes = limit_bytes;
    }
    return "\nUnder a limit, weights, gradients and state can also wait elsewhere, at a cost in time:" +
           line_to_type(suggestion, audience_);
  }

  const Profile& profile_;
  const Evidence& evidence_;
  const Audience& audience_;
};

}  // namespace

std::string advise(const Profile& profile, const Evidence& evidence, const Audience& audience) {
  return Adviser(profile, evidence, audience).advise();
}

}  // namespace slimgrad::detail
