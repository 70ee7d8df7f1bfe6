#include "profile/summary.h"

#include <algorithm>
#include <array>
#include <map>
#include <ostream>

#include "torch/fmt.h"

namespace slimgrad {
namespace detail {
namespace {

constexpr size_t kPrintedTotals = 5;

Profile::Totals totals_by(const Profile& profile, std::string Profile::SavedTensor::* key) {
  std::map<std::string, int64_t> sums;
  for (const Profile::SavedTensor& tensor : profile.saved) sums[tensor.*key] += tensor.bytes;
  Profile::Totals totals(sums.begin(), sums.end());
  std::ranges::stable_sort(totals, std::greater(), &Profile::Totals::value_type::second);
  return totals;
}

TextTable totals_table(const Profile::Totals& totals, const std::string& heading) {
  int64_t sum = 0;
  for (const auto& [name, bytes] : totals) sum += bytes;
  TextTable table{{heading, format_bytes(sum)}};
  for (const auto& [name, bytes] : totals) {
    if (table.size() > kPrintedTotals) break;
    table.push_back({"  " + shown_module(name), format_bytes(bytes), format_share(bytes, sum)});
  }
  return table;
}

}  // namespace

std::string format_fixed(double number, int decimals) {
  return fmt::format("{:.{}f}", number, decimals);
}

double share_of(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
}

std::string format_share(int64_t part, int64_t whole) {
  return format_fixed(100 * share_of(part, whole), 0) + "%";
}

std::string time_ratio(const Profile& profile, const Profile::Forecast& forecast) {
  return format_fixed(forecast.seconds / profile.seconds, 2) + "x";
}

std::string format_seconds(double seconds) {
  const double count = seconds < 1 ? 1000 * seconds : seconds;
  return format_fixed(count, count >= 100 ? 0 : count >= 10 ? 1 : 2) + (seconds < 1 ? " ms" : " s");
}

std::string_view name_of(Profile::Phase phase) {
  constexpr std::array kPhases{"forward", "backward", "optimiser step"};
  return kPhases[static_cast<size_t>(phase)];
}

std::string shown_module(std::string name) {
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return name.empty() ? "(no module)" : name;
}

int64_t total_bytes(const Profile& profile) {
  return profile.weight_bytes + profile.optimizer_bytes + profile.gradient_bytes + profile.activation_bytes;
}

std::string headline(const Profile& profile) {
  const ProfileWords& words = profile.words;
  const std::string subject = words.preface + words.subject;
  const std::string seconds = format_seconds(profile.seconds);
  if (words.is_estimate) {
    return fmt::format(
        "{} was run at the least budget, to predict from. Without slimgrad it would take about {}, and peak about {} "
        "above its start.",
        subject, seconds, format_bytes(profile.peak_bytes));
  }
  return fmt::format("{} took {} {} slimgrad, and peaked {} above its start. The process held {}.", subject, seconds,
                     profile.has_scope ? "with" : "without", format_bytes(profile.peak_bytes),
                     format_bytes(profile.resident_bytes));
}

TextTable split_table(const Profile& profile) {
  const int64_t total = total_bytes(profile);
  TextTable table{{c10::str("at the peak (", name_of(profile.peak_phase), ")"), format_bytes(total), ""}};
  const auto add = [&](const char* name, int64_t bytes) {
    table.push_back({name, format_bytes(bytes), format_share(bytes, total)});
  };
  if (profile.weight_bytes > 0) add("  weights", profile.weight_bytes);
  if (profile.optimizer_bytes > 0) add("  optimiser state", profile.optimizer_bytes);
  add("  gradients", profile.gradient_bytes);
  add(profile.peak_phase == Profile::Phase::kOptimizer ? "  temporaries" : "  activations", profile.activation_bytes);
  return table;
}

TextTable forecast_table(const Profile& profile) {
  TextTable table{{"budget", "predicted peak", "time", profile.words.is_estimate ? "against plain" : "against now"}};
  for (const Profile::Forecast& forecast : profile.forecasts) {
    const auto budget = forecast.budget_bytes;
    table.push_back({budget ? format_bytes(*budget) : "none", format_bytes(forecast.peak_bytes),
                     format_seconds(forecast.seconds), time_ratio(profile, forecast)});
  }
  return table;
}

}  // namespace detail

Profile::Totals Profile::saved_by_module() const {
  return detail::totals_by(*this, &SavedTensor::module);
}

Profile::Totals Profile::saved_by_operator() const {
  return detail::totals_by(*this, &SavedTensor::made_by);
}

std::ostream& operator<<(std::ostream& out, const Profile& profile) {
  using namespace detail;
  TextTable bytes = split_table(profile);
  const auto add = [&](const Profile::Totals& totals, const std::string& heading) {
    if (totals.empty()) return;
    bytes.emplace_back();
    std::ranges::copy(totals_table(totals, heading), std::back_inserter(bytes));
  };
  add(profile.saved_by_module(), "saved, by module");
  add(profile.saved_by_operator(), "saved, by operator");
  out << headline(profile) << "\n\n" << format_table(bytes, "lrr") << "\n\n";
  if (!profile.forecasts.empty()) out << format_table(forecast_table(profile), "lrrr") << "\n\n";
  return out << profile.advice();
}

}  // namespace slimgrad
