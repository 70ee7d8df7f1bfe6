// A profile as one HTML page.
#include <cerrno>
#include <fstream>
#include <map>
#include <sstream>

#include "profile/charts.h"
#include "profile/summary.h"

namespace slimgrad {
namespace detail {
namespace {

constexpr size_t kRowsOnPage = 20;

constexpr const char* kPageHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>slimgrad profile</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 1080px; margin: 20px auto;
       padding: 0 20px }
h1 { font-size: 22px; margin: 0 }
h2 { font-size: 16px; margin: 18px 0 2px }
p { margin: 6px 0 }
#advice { background: #eef4fb; border-left: 4px solid #3b7dd8; padding: 8px 12px; white-space: pre-wrap;
          overflow-wrap: anywhere }
#advice code { font-weight: bold; user-select: all }
.row { display: flex; flex-wrap: wrap; gap: 0 24px; align-items: flex-start }
.row > :first-child { flex: 2 1 560px; min-width: 0 }
.row > :last-child { flex: 1 1 330px; margin-top: 12px }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: 2px 8px; border-bottom: 1px solid #e4e7eb; overflow-wrap: break-word }
td:first-child { overflow-wrap: anywhere; min-width: 6em }
#tensors td:first-child { min-width: 14em }
th, #tensors td:is(:nth-child(3), :nth-child(5)) { white-space: nowrap }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 5px }
.legend > span { margin-right: 14px; white-space: nowrap }
.bar { display: flex; width: 240px; height: 12px }
text { font-size: 12px; fill: #52606d }
polyline { fill: none }
.grid { stroke: #e4e7eb }
.border { stroke: #52606d; stroke-dasharray: 3 3 }
.curve { stroke: #3b7dd8; stroke-width: 2; pointer-events: none }
.activations, .recomputed { fill: #3b7dd8; background: #3b7dd8 }
.gradients, .packed { fill: #f0a030; background: #f0a030 }
.state, .offloaded { fill: #9b7fd1; background: #9b7fd1 }
.weights, .kept { fill: #9aa5b1; background: #9aa5b1 }
.dropped { background: #3aa981 }
</style>
)";

using MarkupTable = std::vector<std::vector<Markup>>;

/// The first row has the headings. `alignment` is as for `format_table`.
template <typename Cell>
Markup html_table(const char* id, const std::vector<std::vector<Cell>>& rows, std::string_view alignment) {
  Markup lines;
  for (const auto& row : rows) {
    Markup cells;
    const char* const tag = &row == &rows.front() ? "th" : "td";
    for (size_t i = 0; i < row.size(); ++i) {
      cells += Markup::element(tag, {{"class", alignment[i] == 'r' ? "number" : "text"}}, row[i]);
    }
    lines += Markup::element("tr", cells);
  }
  return Markup::element("div", Markup::element("table", {{"id", id}}, lines));
}

Markup colour_key(const std::string& style, const std::string& name) {
  return Markup::element("span", Markup::element("span", {{"class", "key " + style}}) + name);
}

Markup side_by_side(const Markup& left, const Markup& right) {
  return Markup::element("div", {{"class", "row"}}, Markup::element("div", left) + right);
}

/// The lines to type are the indented ones.
Markup advice_section(const Profile& profile) {
  Markup text;
  std::istringstream lines(profile.advice());
  for (std::string line; std::getline(lines, line);) {
    text += line.starts_with("  ") ? Markup("  ") + Markup::element("code", line.substr(2)) : Markup(line);
    if (!lines.eof()) text += Markup("\n");
  }
  return Markup::element("p", {{"id", "advice"}}, text);
}

Markup timeline_section(const Profile& profile) {
  Markup keys = colour_key("activations", "activations and temporaries") + colour_key("gradients", "gradients");
  if (profile.optimizer_bytes > 0) keys += colour_key("state", "optimiser state");
  if (profile.weight_bytes > 0) keys += colour_key("weights", "weights");
  return Markup::element("h2", profile.words.is_estimate ? "Live bytes over the step, at the least budget"
                                                         : "Live bytes over the step") +
         side_by_side(timeline_chart(profile) + Markup::element("p", {{"class", "legend"}}, keys),
                      html_table("split", split_table(profile), "lrr"));
}

Markup forecast_section(const Profile& profile) {
  return Markup::element("h2", "Predicted time at each budget") +
         side_by_side(forecast_chart(profile), html_table("budgets", forecast_table(profile), "lrrr"));
}

/// Each module has a bar, split by what was done with its tensors.
Markup modules_table(const Profile& profile) {
  std::map<std::string, std::map<std::string, int64_t>> treated_bytes;
  for (const Profile::SavedTensor& tensor : profile.saved)
    treated_bytes[tensor.module][tensor.treatment] += tensor.bytes;
  const Profile::Totals totals = profile.saved_by_module();
  MarkupTable rows{{"module", "saved", "what was done"}};
  for (const auto& [module, bytes] : totals) {
    if (rows.size() > kRowsOnPage) break;
    Markup bar;
    for (const auto& [treatment, part_bytes] : treated_bytes[module]) {
      const double percent = 100 * static_cast<double>(part_bytes) / static_cast<double>(totals.front().second);
      bar += Markup::element("span", {{"class", treatment},
                                      {"style", "width: " + format_fixed(percent, 1) + "%"},
                                      {"title", format_bytes(part_bytes) + " " + treatment}});
    }
    rows.push_back({shown_module(module), format_bytes(bytes), Markup::element("div", {{"class", "bar"}}, bar)});
  }
  return html_table("modules", rows, "lrl");
}

Markup operators_table(const Profile& profile) {
  TextTable rows{{"made by", "saved"}};
  for (const auto& [name, bytes] : profile.saved_by_operator()) {
    if (rows.size() <= kRowsOnPage) rows.push_back({name, format_bytes(bytes)});
  }
  return html_table("operators", rows, "lr");
}

Markup tensors_table(const Profile& profile) {
  MarkupTable rows{{"module", "made by", "tensor", "size", "what was done", "why"}};
  for (const Profile::SavedTensor& tensor : profile.saved) {
    if (rows.size() > kRowsOnPage) break;
    rows.push_back({shown_module(tensor.module), tensor.made_by, tensor.type, format_bytes(tensor.bytes),
                    colour_key(tensor.treatment, tensor.treatment), tensor.reason});
  }
  return html_table("tensors", rows, "lllrll");
}

Markup saved_section(const Profile& profile) {
  std::map<std::string, int64_t> treated_bytes;
  for (const Profile::SavedTensor& tensor : profile.saved) treated_bytes[tensor.treatment] += tensor.bytes;
  Markup keys = Markup::element("span", profile.has_scope ? "In the step's scope:" : "In a trial at the least budget:");
  for (const auto& [treatment, bytes] : treated_bytes) {
    keys += " " + colour_key(treatment, format_bytes(bytes) + " " + treatment);
  }
  return Markup::element("h2", "Saved for backward") + Markup::element("p", {{"class", "legend"}}, keys) +
         side_by_side(modules_table(profile), operators_table(profile)) +
         Markup::element("h2", "The largest saved tensors") + tensors_table(profile);
}

}  // namespace
}  // namespace detail

void Profile::save_html(const std::filesystem::path& path) const {
  using namespace detail;
  Markup body = Markup::element("h1", "slimgrad profile") + Markup::element("p", headline(*this)) +
                advice_section(*this) + timeline_section(*this);
  if (!forecasts.empty()) body += forecast_section(*this);
  if (!saved.empty()) body += saved_section(*this);

  std::ofstream file(path);
  file << kPageHead << Markup::element("body", body).source() << "\n</html>\n";
  file.close();
  if (!file) {
    const std::error_code cause(errno, std::generic_category());
    throw std::filesystem::filesystem_error("slimgrad: the profile can't be written", path, cause);
  }
}

}  // namespace slimgrad
