#include "scope/report.h"

#include <array>
#include <iomanip>
#include <map>
#include <numeric>
#include <set>
#include <sstream>

#include "scope/table.h"
#include "torch/fmt.h"

namespace slimgrad {
namespace detail {
namespace {

using Treatment = Report::Treatment;

std::string_view reason_for_keeping(const Tape& tape, const SavedRecord& save) {
  if (save.origin == plan::kNone)
    return "it was made where the scope can't see: before it, or by code that it doesn't follow";
  if (save.form == SavedRecord::Form::kAsItIs)
    return "keep() asked for it, or it may have been written through a pointer";
  const plan::Value& value = tape.trace().values[save.origin];
  if (const auto reason = tape.not_replayable_reason(value.producer); !reason.empty()) return reason;
  if (value.bytes < tape.goal().min_evicted_bytes) return "it is too small to be worth a replay";
  if (value.pinned) {
    return tape.is_uninitialised(save.origin) ? "it is uninitialised"
                                              : "it is small, and makes the replay of its operator faster";
  }
  if (value.released == plan::kNever) return "the program holds it anyway";
  return tape.goal().kind == plan::Goal::Kind::kFree ? "recomputing it takes time, and there is no budget"
                                                     : "there was room, or other tensors were better to recompute";
}

std::pair<Treatment, std::string_view> treatment_of(const Tape& tape, const SavedRecord& save) {
  if (save.form == SavedRecord::Form::kDropped) return {Treatment::kDropped, "backward reads only its shape"};
  if (save.form == SavedRecord::Form::kBits) return {Treatment::kPacked, "backward reads only its sign"};
  if (save.is_compact) return {Treatment::kPacked, "a mask or a position in a window needs only a few bits"};
  if (save.form == SavedRecord::Form::kValue && tape.was_offloaded(save.origin)) {
    return {Treatment::kOffloaded, "its room was needed, and a copy was cheaper than recomputing it"};
  }
  if (save.form == SavedRecord::Form::kValue && tape.was_evicted(save.origin)) {
    return {Treatment::kRecomputed, tape.goal().kind == plan::Goal::Kind::kFree
                                        ? "it costs next to nothing to recompute"
                                        : "its room was needed"};
  }
  return {Treatment::kKept, reason_for_keeping(tape, save)};
}

constexpr size_t kMostSummedModules = 24;

/// By Treatment.
using TreatedBytes = std::array<int64_t, 5>;

int64_t sum_of(const TreatedBytes& treated) {
  return std::reduce(treated.begin(), treated.end());
}

/// "3 MiB recomputed, 1 MiB kept"
std::string list_treatments(const TreatedBytes& treated) {
  std::string text;
  for (size_t i = 0; i < treated.size(); ++i) {
    if (treated[i] == 0) continue;
    text += c10::str(text.empty() ? "" : ", ", format_bytes(treated[i]), " ", name_of(static_cast<Treatment>(i)));
  }
  return text;
}

/// "layers.*.mlp" for "layers.3.mlp". A number at the end names a layer of a Sequential and not a block, and stays.
std::string without_block_number(std::string module) {
  for (size_t start = 0, dot = 0; (dot = module.find('.', start)) != std::string::npos; start = dot + 1) {
    if (dot > start && module.find_first_not_of("0123456789", start) == dot)
      return module.replace(start, dot - start, "*");
  }
  return module;
}

/// Empty where the list of tensors is short, and has each module only once anyway.
TextTable sum_by_module(std::span<const Report::Row> rows) {
  std::set<std::string_view> modules;
  size_t named_rows = 0;
  for (const Report::Row& row : rows) {
    if (!row.place) continue;
    modules.insert(*row.place);
    ++named_rows;
  }
  const bool joins_blocks = modules.size() > kMostSummedModules;
  if (named_rows == modules.size() && !joins_blocks) return {};

  std::map<std::string, TreatedBytes> by_module;
  for (const Report::Row& row : rows) {
    const std::string module = row.place && !row.place->empty() ? *row.place : "(no module)";
    by_module[joins_blocks ? without_block_number(module) : module][static_cast<size_t>(row.treatment)] += row.bytes;
  }
  std::vector<std::pair<std::string, TreatedBytes>> sums(by_module.begin(), by_module.end());
  std::ranges::stable_sort(sums, std::greater(), [](const auto& sum) { return sum_of(sum.second); });
  if (sums.size() > kMostSummedModules) {
    auto& [name, rest] = sums[kMostSummedModules - 1];
    for (const auto& [module, treated] : std::span(sums).subspan(kMostSummedModules)) {
      std::ranges::transform(rest, treated, rest.begin(), std::plus());
    }
    name = fmt::format("({} others)", sums.size() - kMostSummedModules + 1);
    sums.resize(kMostSummedModules);
  }
  TextTable lines{{"module", "saved", "what was done"}};
  for (const auto& [module, treated] : sums) {
    lines.push_back({module, format_bytes(sum_of(treated)), list_treatments(treated)});
  }
  return lines;
}

}  // namespace

std::string summarize(const ScopeStats& stats) {
  const TreatedBytes freed{stats.dropped_bytes, stats.packed_bytes, stats.recomputed_bytes, stats.offloaded_bytes};
  std::string text = "peaked at " + format_bytes(stats.peak_bytes);
  if (stats.over_budget_bytes > 0) text += ", " + format_bytes(stats.over_budget_bytes) + " too high";
  if (sum_of(freed) > 0) {
    text += fmt::format(", and did without {} of the {} that it would have saved for backward ({})",
                        format_bytes(sum_of(freed)), format_bytes(stats.plain_saved_bytes), list_treatments(freed));
  } else if (stats.tiled_bytes == 0 && stats.paged_bytes == 0) {
    text += ", and kept the " + format_bytes(stats.plain_saved_bytes) + " that plain PyTorch saves for backward";
  }
  if (stats.tiled_bytes > 0) text += ", with " + format_bytes(stats.tiled_bytes) + " in tiles";
  if (stats.paged_bytes > 0) text += ", with " + format_bytes(stats.paged_bytes) + " paged out";
  return text;
}

Report make_report(const Tape& tape, std::span<const ModulePath> places, int64_t peak_bytes) {
  Report report;
  ska::flat_hash_map<plan::ValueId, size_t> row_of_value;
  ska::flat_hash_map<const void*, size_t> row_of_storage;
  for (const SavedRecord& save : tape.saved_records()) {
    if (save.backward_overwrites_it) {
      report.spared_by_loss_bytes = std::max(report.spared_by_loss_bytes, 2 * save.view.span_bytes());
    }
    if (save.plain_bytes == 0) continue;
    const bool is_value = save.origin != plan::kNone;
    size_t index = report.rows.size();
    if (is_value) index = row_of_value.emplace(save.origin, index).first->second;
    if (!is_value && save.storage != nullptr) index = row_of_storage.emplace(save.storage, index).first->second;

    const auto [treatment, reason] = treatment_of(tape, save);
    if (index == report.rows.size()) {
      const plan::OpId op = is_value ? tape.trace().values[save.origin].producer : save.by;
      report.rows.push_back({is_value ? tape.name_of(op) : "unseen code", places[op], at::DimVector(save.view.sizes()),
                             save.view.dtype(), save.plain_bytes, treatment, reason});
    } else if (treatment > report.rows[index].treatment) {  // the operator that needs the most decides
      report.rows[index].treatment = treatment;
      report.rows[index].reason = reason;
    }
  }

  ScopeStats& stats = report.stats;
  const std::array by_treatment{&stats.dropped_bytes, &stats.packed_bytes, &stats.recomputed_bytes,
                                &stats.offloaded_bytes, &stats.kept_bytes};
  for (const Report::Row& row : report.rows) {
    stats.plain_saved_bytes += row.bytes;
    *by_treatment[static_cast<size_t>(row.treatment)] += row.bytes;
  }
  stats.peak_bytes = peak_bytes;
  if (tape.goal().budget_bytes > 0) {
    stats.over_budget_bytes = std::max<int64_t>(peak_bytes - tape.goal().budget_bytes, 0);
  }
  stats.recomputed_ops = tape.replay_count();
  stats.recompute_seconds = tape.replay_seconds();
  return report;
}

std::string_view name_of(Report::Treatment treatment) {
  constexpr std::array kTreatments{"dropped", "packed", "recomputed", "offloaded", "kept"};
  return kTreatments[static_cast<size_t>(treatment)];
}

Report Report::joined_with(const Report& other) const {
  Report joined = *this;
  joined.rows.insert(joined.rows.end(), other.rows.begin(), other.rows.end());
  for (const auto field : {&ScopeStats::peak_bytes, &ScopeStats::over_budget_bytes}) {
    joined.stats.*field = std::max(stats.*field, other.stats.*field);
  }
  for (const auto field : {&ScopeStats::plain_saved_bytes, &ScopeStats::kept_bytes, &ScopeStats::dropped_bytes,
                           &ScopeStats::packed_bytes, &ScopeStats::recomputed_bytes, &ScopeStats::offloaded_bytes,
                           &ScopeStats::recomputed_ops, &ScopeStats::tiled_bytes}) {
    joined.stats.*field += other.stats.*field;
  }
  joined.stats.recompute_seconds += other.stats.recompute_seconds;
  return joined;
}

std::string Report::explain() const {
  if (rows.empty()) return "No step has saved a tensor in this scope.";
  TextTable lines{{"made by", "tensor", "size", "what was done", "why"}};
  for (const Row& row : rows) {
    lines.push_back({name_in_module(row.made_by, row.place), c10::str(row.dtype, at::IntArrayRef(row.sizes)),
                     format_bytes(row.bytes), std::string(name_of(row.treatment)), std::string(row.reason)});
  }
  const TextTable sums = sum_by_module(rows);
  return (sums.empty() ? "" : format_table(sums, "lrl") + "\n\n") + format_table(lines, "llrll");
}

}  // namespace detail

std::ostream& operator<<(std::ostream& out, const ScopeStats& stats) {
  std::ostringstream seconds;
  seconds << std::fixed << std::setprecision(3) << stats.recompute_seconds << " s";
  return out << detail::format_table({{"peak", format_bytes(stats.peak_bytes)},
                                      {"over budget", format_bytes(stats.over_budget_bytes)},
                                      {"plain would save", format_bytes(stats.plain_saved_bytes)},
                                      {"  kept", format_bytes(stats.kept_bytes)},
                                      {"  dropped", format_bytes(stats.dropped_bytes)},
                                      {"  packed", format_bytes(stats.packed_bytes)},
                                      {"  recomputed", format_bytes(stats.recomputed_bytes)},
                                      {"  offloaded", format_bytes(stats.offloaded_bytes)},
                                      {"tiled", format_bytes(stats.tiled_bytes)},
                                      {"paged out", format_bytes(stats.paged_bytes)},
                                      {"written by paging", format_bytes(stats.paged_written_bytes)},
                                      {"recomputed operators", std::to_string(stats.recomputed_ops)},
                                      {"recompute time", seconds.str()}},
                                     "lr");
}

}  // namespace slimgrad
