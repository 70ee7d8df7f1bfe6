// Taking back a forward that BudgetError refuses, so that the retry is the step's only run.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>
#include <slimgrad/scope.h>

#include <mutex>

#include "replay/undo_log.h"
#include "rules/op_rule.h"
#include "torch/intercept.h"

namespace slimgrad::detail {

/// Logs what a forward does to generators, and to tensors that are older than it: running statistics, counters, a
/// spectral norm's vectors. Part of a ScopeDispatcher.
class ForwardUndo {
 public:
  /// Logs what `call` is about to change, and has `run` make the call. In a step that `is_known` so far, and so will
  /// hardly be refused, large tensors aren't worth a copy.
  void around(const OperatorCall& call, const OpRule& rule, bool is_known, c10::function_ref<void()> run);

  /// For a write that no operator announces.
  void before_write(const at::Tensor& tensor, bool is_known);

  /// Puts all of it back. Returns `error`, which says so if something couldn't be.
  BudgetError undo(const BudgetError& error);

 private:
  std::mutex mutex_;
  UndoLog log_;
  ska::flat_hash_set<const c10::StorageImpl*> new_storages_;  // a live, older storage can't share an address
  bool has_started_ = false;
  int64_t copied_bytes_ = 0;
  int64_t uncopied_bytes_ = 0;
};

}  // namespace slimgrad::detail
