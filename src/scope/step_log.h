// How a profile learns of steps, whichever scope they run in.
#pragma once

#include <future>
#include <memory>
#include <vector>

#include "budget/module_path.h"
#include "plan/trace.h"
#include "scope/report.h"

namespace slimgrad::detail {

class Step;

struct FinishedStep {
  std::shared_ptr<const Report> report;
  /// With measured baselines. Empty unless backward has run.
  plan::Trace trace;
  /// What was expected of backward when forward ended, on which a first step's budget is judged. Where forward went on
  /// a little after that, the last operators have none.
  std::vector<plan::Baseline> expected;
  /// About the least budget with `exact=False`, where that is much less than without.
  std::optional<int64_t> tiled_budget_bytes;
};

/// For FinishedStep::expected, from a trace with estimated baselines. `modules` has an entry for each operator.
std::vector<plan::Baseline> expected_baselines(const plan::Trace& trace, std::span<const ModulePath> modules);

/// While it lives, it lists the steps that this thread begins. It keeps none of them alive.
class StepLog {
 public:
  StepLog();
  ~StepLog();
  StepLog(const StepLog&) = delete;
  StepLog& operator=(const StepLog&) = delete;

  /// If this thread has a log, `step` must keep the promise when it finishes.
  static std::optional<std::promise<FinishedStep>> enrol(std::weak_ptr<Step> step);

  /// Finishes the steps that are still running, and returns all that saved something.
  std::vector<FinishedStep> take();

 private:
  StepLog* outer_;
  std::vector<std::pair<std::weak_ptr<Step>, std::future<FinishedStep>>> steps_;
};

/// While it lives, entering a scope on this thread does nothing.
class ScopesIgnored {
 public:
  ScopesIgnored();
  ~ScopesIgnored();
  ScopesIgnored(const ScopesIgnored&) = delete;
  ScopesIgnored& operator=(const ScopesIgnored&) = delete;

  static bool is_on();
};

}  // namespace slimgrad::detail
