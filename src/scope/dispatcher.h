// A thread's stay in a scope.
#pragma once

#include "scope/state.h"
#include "scope/step.h"
#include "torch/intercept.h"

namespace slimgrad::detail {

/// Sorts the thread's operators into those to pass on, to replace and to record, and starts a step whenever one is due.
/// An inner session only joins its scope to the steps of the outermost. Used by one thread.
class ScopeDispatcher final : public Interceptor {
 public:
  explicit ScopeDispatcher(std::shared_ptr<ScopeState> scope);
  ~ScopeDispatcher() override;
  ScopeDispatcher(const ScopeDispatcher&) = delete;
  ScopeDispatcher& operator=(const ScopeDispatcher&) = delete;

  /// Returns the error to throw, if any.
  std::optional<BudgetError> leave();

  /// Forward has failed.
  void abandon();

  void intercept(const OperatorCall& call) override;

  /// The step that this thread is recording, if any.
  static Step* current_step();
  static void pause(bool paused);

 private:
  void start_step(c10::Device device);
  bool prepare_step(c10::ArrayRef<c10::IValue> arguments);
  bool try_substitute(const OperatorCall& call, const OperatorInfo& info);

  std::shared_ptr<ScopeState> scope_;
  std::shared_ptr<std::vector<std::shared_ptr<ScopeState>>> inner_scopes_;  // shared with the outermost session
  std::shared_ptr<Step> step_;
  bool owns_step_ = false;
  int steps_trained_ = 0;
  std::optional<BudgetError> earlier_refusal_;  // of a step whose backward ran inside the scope
  std::optional<InterceptGuard> guard_;
};

}  // namespace slimgrad::detail
