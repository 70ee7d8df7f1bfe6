// What a Scope and its copies share.
#pragma once

#include <slimgrad/scope.h>

#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>

#include "budget/plan_cache.h"
#include "memory/cpu_allocator.h"
#include "memory/limit.h"
#include "offload/backend.h"
#include "paging/scope_paging.h"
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
  PlanCache& plans(c10::Device device);
  [[nodiscard]] bool has_trained() const { return has_trained_; }
  /// Null without `offload`.
  [[nodiscard]] const std::shared_ptr<OffloadBackend>& offload_backend() const { return offload_backend_; }

  /// For a step that begins now.
  [[nodiscard]] plan::Goal goal_on(c10::Device device);

  /// Null without a limit.
  [[nodiscard]] Limit* limit() { return limit_ ? &*limit_ : nullptr; }

  /// Likewise.
  [[nodiscard]] ScopePaging* paging() { return paging_ ? &*paging_ : nullptr; }
  [[nodiscard]] ScopePaging::Weights weights_with_paged_gradients() {
    return paging_ ? paging_->weights_with_paged_gradients() : ScopePaging::Weights();
  }

  /// An optimiser is about to allocate `bytes`. Throws BudgetError, or warns, if this scope has trained under a limit
  /// that doesn't leave that much.
  void check_room_for_optimizer(c10::Device device, int64_t bytes, const std::string& name);

  /// Whether it is entered by the calls of a slimmed model, as opposed to a block of the program's own.
  [[nodiscard]] bool wraps_model() const { return wraps_model_; }
  void wrap_model() { wraps_model_ = true; }

  /// For tests of exactness: evicts whatever can be, whatever its size or cost.
  void evict_everything() { evict_everything_ = true; }

  /// The step that this thread began last, or last on `device`, if its graph is alive.
  [[nodiscard]] std::shared_ptr<Step> running_step(std::optional<c10::Device> device = std::nullopt) const;
  void begin(const std::shared_ptr<Step>& step);
  void end(const Step& step, const std::shared_ptr<const Report>& report);

  /// Of the last step, which may still be running, together with its siblings on other devices.
  [[nodiscard]] std::shared_ptr<const Report> last_report() const;
  [[nodiscard]] ScopeStats last_stats() const;
  [[nodiscard]] ScopeStats worst_stats() const;

  /// How a step went over its budget or limit.
  struct Overshoot {
    int64_t budget_bytes;
    int64_t peak_bytes;
    int64_t over_bytes;
    bool had_plan;  ///< It was planned from the measurements of a step just like it.
    int64_t offload_capacity_bytes;
  };
  /// By the signature of the step's sizes.
  void note_overshoot(size_t signature, const Overshoot& overshoot);
  [[nodiscard]] std::optional<Overshoot> overshoot_of(size_t signature) const;

  /// Whether a step that is so far over deserves a warning, after those that have been given.
  bool is_new_worst(int64_t over_bytes);

 private:
  struct BegunStep {
    c10::Device device;
    std::weak_ptr<Step> step;
    const Step* address;                   // a weak pointer can't be compared with a step that is being destroyed
    std::shared_ptr<const Report> report;  // once it has ended, if it saved anything
  };

  [[nodiscard]] plan::Offload offload_on(c10::Device device) const;

  const ScopeOptions options_;
  std::shared_ptr<OffloadBackend> offload_backend_;
  std::atomic<bool> evict_everything_ = false;
  std::atomic<bool> wraps_model_ = false;
  std::atomic<bool> has_trained_ = false;
  std::optional<Limit> limit_;
  std::optional<ScopePaging> paging_;

  mutable std::mutex mutex_;
  std::unordered_map<c10::Device, PlanCache> plans_;
  std::map<ThreadId, std::vector<BegunStep>> running_;  // one for each device, the latest last
  std::vector<BegunStep> last_begun_;                   // with its siblings
  std::shared_ptr<const Report> last_report_ = std::make_shared<Report>();
  ScopeStats worst_;
  std::map<size_t, Overshoot> overshoots_;
  int64_t warned_bytes_ = 0;
  std::optional<PagePoolLease> pool_;  // from the first step on
};

/// The goal of a step that two scopes take part in.
plan::Goal tighter(const plan::Goal& outer, const plan::Goal& inner);

}  // namespace slimgrad::detail
