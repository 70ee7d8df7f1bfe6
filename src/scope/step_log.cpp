#include "scope/step_log.h"

#include "scope/step.h"

namespace slimgrad::detail {
namespace {

thread_local StepLog* innermost_step_log = nullptr;
thread_local int scopes_ignored_depth = 0;

}  // namespace

// A scope around the model alone counts the model's results throughout, unless they go straight into a loss. A forecast
// can't tell how the program will call the model, so it takes the safe side.
std::vector<plan::Baseline> expected_baselines(const plan::Trace& trace, std::span<const ModulePath> modules) {
  const auto is_of_model = [](const ModulePath& path) { return path && !path->ends_with("Loss"); };
  const auto after_model =
      static_cast<plan::OpId>(modules.rend() - std::find_if(modules.rbegin(), modules.rend(), is_of_model));
  int64_t result_bytes = 0;
  for (const plan::Value& value : trace.values) {
    const bool is_result =
        value.producer != plan::kNone && value.producer < after_model && value.released > after_model;
    if (is_result && value.released != plan::kNever) result_bytes += value.bytes;
  }
  std::vector<plan::Baseline> baselines;
  for (const plan::Op& op : trace.ops) {
    plan::Baseline& baseline = baselines.emplace_back(op.baseline);
    baseline.waiting_bytes += result_bytes;
    baseline.backward_bytes += result_bytes;
  }
  return baselines;
}

StepLog::StepLog() : outer_(std::exchange(innermost_step_log, this)) {}

StepLog::~StepLog() {
  innermost_step_log = outer_;
}

std::optional<std::promise<FinishedStep>> StepLog::enrol(std::weak_ptr<Step> step) {
  if (innermost_step_log == nullptr) return std::nullopt;
  std::promise<FinishedStep> promise;
  innermost_step_log->steps_.emplace_back(std::move(step), promise.get_future());
  return promise;
}

std::vector<FinishedStep> StepLog::take() {
  std::vector<FinishedStep> finished;
  for (auto& [step, outcome] : std::exchange(steps_, {})) {
    if (const auto running = step.lock()) running->finish();
    FinishedStep next = outcome.get();  // waits if another thread is destroying the step
    if (!next.report->rows.empty()) finished.push_back(std::move(next));
  }
  return finished;
}

ScopesIgnored::ScopesIgnored() {
  ++scopes_ignored_depth;
}

ScopesIgnored::~ScopesIgnored() {
  --scopes_ignored_depth;
}

bool ScopesIgnored::is_on() {
  return scopes_ignored_depth > 0;
}

}  // namespace slimgrad::detail
