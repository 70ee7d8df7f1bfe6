#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "checkpoint/fingerprints.h"
#include "torch/intercept.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

/// While it lives, `is_recomputing()` holds on this thread, and the runs that were under way on it see nothing.
class RecomputingGuard {
 public:
  RecomputingGuard();
  ~RecomputingGuard();
  RecomputingGuard(const RecomputingGuard&) = delete;
  RecomputingGuard& operator=(const RecomputingGuard&) = delete;
};

/// Follows one run of a checkpointed function, on the thread that constructs it. It fingerprints what the run saves for
/// backward, and announces what the run is about to change.
class Watcher : private Interceptor {
 public:
  explicit Watcher(Fingerprints& fingerprints);

  void watch(c10::function_ref<void()> function);

 protected:
  /// `key` is unique within the run, and the same for the same tensor of another run.
  virtual std::shared_ptr<SavedTensor> save(const at::Tensor& tensor, Fingerprint key) = 0;

  virtual void before_read(const at::Tensor& /*tensor*/) {}
  virtual void before_write(const at::Tensor& tensor) = 0;
  /// It may get other memory, or another shape. Comes before each write too.
  virtual void before_new_data(const at::Tensor& tensor) = 0;
  virtual void before_draw(const at::Generator& generator) = 0;

  /// Unwinds the function with an exception, as soon as all that it has saved is complete.
  void stop();
  [[nodiscard]] bool has_stopped() const { return stopped_; }

  /// Whether, after its last save, the run did enough work to pay for an exception, and none that a saved tensor sees.
  [[nodiscard]] bool has_skippable_tail() const;

  /// For messages: who is saving a tensor just now.
  [[nodiscard]] std::string saver() const;

 private:
  /// An operator that the function called itself. The operators inside it vary with autocast's cache.
  struct Call {
    const c10::OperatorHandle* op;
    Fingerprint fingerprint = 0;
    Fingerprint gradient_mask = 0;
    uint64_t saves = 0;
    bool fills_after_saving = false;
    std::vector<at::Tensor> written;
  };

  void intercept(const OperatorCall& call) override;
  void run_outermost(const OperatorCall& call);
  void run_kernel(const OperatorCall& call);
  void read_arguments(const OperatorCall& call);
  void read_generator(const OperatorCall& call);
  void announce_writes(const OperatorCall& call);
  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor);
  void unwind();

  Fingerprints& fingerprints_;
  int recomputing_depth_;
  int graph_task_;
  Call* call_ = nullptr;
  Fingerprint custom_saves_ = 0;  // all that was saved outside operators, by custom functions and inner checkpoints
  std::unordered_map<Fingerprint, uint64_t> occurrences_;
  int64_t tail_elements_ = 0;
  bool tail_writes_ = false;
  bool stopping_ = false;
  bool stopped_ = false;
};

/// Keeps a saved tensor as autograd would.
std::shared_ptr<SavedTensor> keep_saved(const at::Tensor& tensor);

}  // namespace slimgrad::detail
