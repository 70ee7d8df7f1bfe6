// Sorts the operators of a thread that is in a scope into those to pass on, to replace and to record.
//
// Note [Where a scope listens]
// It sees every operator of the thread between entering and leaving, and what it does depends on the ThreadMode:
//  - In an ordinary forward it replaces some operators with ours, records all, and takes over what they save.
//  - A backward that builds a graph is recorded like a forward, also where it runs on an accelerator's own thread.
//  - Under someone else's saved-tensor hooks it records without taking what is saved, so that what comes out of a
//    checkpointed block has a history. It replaces nothing there, since the block's second run wouldn't.
//  - Without grad mode it records the forward of a custom function, and short stretches in the middle of a forward.
//    A long stretch is a teacher, a rollout or an optimiser, and is no part of what backward needs.
//  - In any other backward, and under transforms, it passes everything on.
// Memory is counted in every mode, and after the scope is left too: that is the meter's job and needs no dispatcher.
#pragma once

#include "scope/forward_undo.h"
#include "scope/state.h"
#include "scope/step.h"
#include "torch/intercept.h"

namespace slimgrad::detail {

/// Belongs to a thread's outermost entry into a scope, and starts a step whenever one is due. Inner entries only join
/// their scopes to its steps. Operators come from that thread, but any thread may leave.
class ScopeDispatcher final : public Interceptor, public std::enable_shared_from_this<ScopeDispatcher> {
 public:
  /// Makes a dispatcher this thread's. The caller installs it as an interceptor.
  static std::shared_ptr<ScopeDispatcher> enter(std::shared_ptr<ScopeState> scope);
  static std::shared_ptr<ScopeDispatcher> current();

  void add_inner_scope(const std::shared_ptr<ScopeState>& scope);
  void remove_inner_scope(const std::shared_ptr<ScopeState>& scope);

  /// Returns the error to throw, if any. What the refused forward changed is then undone.
  std::optional<BudgetError> leave();
  /// Forward has failed.
  void abandon();

  void intercept(const OperatorCall& call) override;

  /// The step that this thread is in, if any.
  static std::shared_ptr<Step> current_step();
  /// The step that would record an operator with these arguments now, if any.
  static std::shared_ptr<Step> step_recording(Arguments arguments);
  /// A compiled graph is about to write `tensor` by pointer, which a refusal must undo.
  static void before_compiled_write(const at::Tensor& tensor);
  /// Whether this thread is in a backward whose operators `step` records.
  static bool records_backward_of(Step& step);
  /// How many Paused guards the thread has.
  static const std::shared_ptr<std::atomic<int>>& pauses_of_this_thread();

  /// Called before a BudgetError is thrown out of an operator, where PyTorch would turn it into a plain
  /// OutOfMemoryError. The bindings throw Python's exception instead.
  static inline void (*before_error_in_operator)(const BudgetError& error, bool was_undone) = nullptr;

 private:
  explicit ScopeDispatcher(std::shared_ptr<ScopeState> scope) : scope_(std::move(scope)) {}

  void start_step(c10::Device device);
  void switch_to(c10::Device device);
  bool is_recording(ThreadMode mode);
  bool select_step_for(Arguments arguments);
  bool try_substitute(const OperatorCall& call, const OpRule& rule);
  void route(const OperatorCall& call, const OpRule& rule, ThreadMode mode);
  [[nodiscard]] bool may_undo() const { return steps_trained_ == 0 && !step_->has_trained(); }
  [[noreturn]] void throw_in_operator(BudgetError error);

  const std::shared_ptr<ScopeState> scope_;
  std::atomic<bool> has_left_ = false;
  int no_grad_operators_in_a_row_ = 0;
  const bool was_entered_for_training_ = c10::GradMode::is_enabled();

  std::recursive_mutex mutex_;  // for the rest, which only the entering thread reads without it
  std::vector<std::shared_ptr<ScopeState>> inner_scopes_;
  std::shared_ptr<Step> step_;
  std::vector<std::shared_ptr<Step>> siblings_;  // on the other accelerators that operators have run on
  bool has_started_step_ = false;
  int steps_trained_ = 0;
  std::shared_ptr<ForwardUndo> undo_ = std::make_shared<ForwardUndo>();
};

}  // namespace slimgrad::detail
