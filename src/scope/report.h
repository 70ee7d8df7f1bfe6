// What a step did, for stats() and explain().
#pragma once

#include <slimgrad/scope.h>

#include <span>
#include <vector>

#include "budget/module_path.h"
#include "tape/tape.h"

namespace slimgrad::detail {

struct Report {
  enum class Treatment { kDropped, kPacked, kRecomputed, kOffloaded, kKept };

  /// One storage, however many operators saved it.
  struct Row {
    std::string_view made_by;
    ModulePath place;
    at::DimVector sizes;
    at::ScalarType dtype;
    int64_t bytes;
    Treatment treatment;
    std::string_view reason;
  };

  ScopeStats stats;
  std::vector<Row> rows;
  /// What PyTorch's cross-entropy would have held beyond ours: the log-probabilities and their gradient.
  int64_t spared_by_loss_bytes = 0;

  /// The rows summed by module, and then each row.
  [[nodiscard]] std::string explain() const;

  /// For steps on two devices: the tensors of both, and the higher peak.
  [[nodiscard]] Report joined_with(const Report& other) const;
};

/// "dropped", "packed" and so on.
std::string_view name_of(Report::Treatment treatment);

/// The peak and what was saved, as the end of a sentence about a step.
std::string summarize(const ScopeStats& stats);

/// `places` has an entry for each operator.
Report make_report(const Tape& tape, std::span<const ModulePath> places, int64_t peak_bytes);

}  // namespace slimgrad::detail
