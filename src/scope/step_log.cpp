#include "scope/step_log.h"

#include "scope/step.h"

namespace slimgrad::detail {
namespace {

thread_local StepLog* innermost_step_log = nullptr;
thread_local int scopes_ignored_depth = 0;

}  // namespace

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
