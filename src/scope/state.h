// What a Scope and its copies share.
#pragma once

#include <slimgrad/scope.h>

#include <atomic>
#include <map>
#include <mutex>

#include "budget/plan_cache.h"
#include "memory/cpu_allocator.h"
#include "offload/backend.h"
#include "plan/goal.h"
#include "scope/report.h"
#include "torch/threads.h"

namespace slimgrad::detail {

class Step;

/// Any thread may call it. It owns no step: a step's graph does.
class ScopeState {
 public:
  explicit ScopeState(const ScopeOptions& options);

  static ScopeState& of(const Scope& scope) { return *scope.state_; }

  [[nodiscard]] const ScopeOptions& options() const { return options_; }
  PlanCache& plans() { return plans_; }
  /// Null without `offload`.
  [[nodiscard]] const std::shared_ptr<OffloadBackend>& offload_backend() const { return offload_backend_; }

  /// For a step that begins now.
  [[nodiscard]] plan::Goal goal_on(c10::Device device) const;

  /// For tests of exactness: evicts whatever can be, whatever its size or cost.
  void evict_everything() { evict_everything_ = true; }

  /// The step that this thread began last, if its graph is alive.
  [[nodiscard]] std::shared_ptr<Step> running_step() const;
  void begin(const std::shared_ptr<Step>& step);
  void end(const Step& step, const std::shared_ptr<const Report>& report);

  /// Of the last step, which may still be running.
  [[nodiscard]] std::shared_ptr<const Report> last_report() const;
  [[nodiscard]] ScopeStats worst_stats() const;

  void warn_over_budget(int64_t over_bytes);

 private:
  [[nodiscard]] plan::Offload offload_on(c10::Device device) const;

  const ScopeOptions options_;
  std::shared_ptr<OffloadBackend> offload_backend_;
  PlanCache plans_;
  std::atomic<bool> evict_everything_ = false;
  std::atomic<bool> has_warned_ = false;

  mutable std::mutex mutex_;
  std::map<ThreadId, std::weak_ptr<Step>> running_;
  std::weak_ptr<Step> last_begun_;
  const Step* last_begun_address_ = nullptr;  // a weak pointer can't be compared with a step that is being destroyed
  std::shared_ptr<const Report> last_report_ = std::make_shared<Report>();
  ScopeStats worst_;
  std::optional<PagePoolLease> pool_;  // from the first step on
};

/// The goal of a step that two scopes take part in.
plan::Goal tighter(const plan::Goal& outer, const plan::Goal& inner);

}  // namespace slimgrad::detail
