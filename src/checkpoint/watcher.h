// Following one run of a checkpointed function, operator by operator.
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
#include "checkpoint/pointer_watch.h"
#include "rules/op_rule.h"
#include "torch/autograd_state.h"
#include "torch/intercept.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

/// While it lives, `is_recomputing()` holds on this thread, and the watchers of the runs that were under way on the
/// thread ignore its operators.
class RecomputingGuard {
 public:
  /// `unsets_new_buffers` is what `should_unset_new_buffers()` answers meanwhile.
  explicit RecomputingGuard(bool unsets_new_buffers);
  ~RecomputingGuard();
  RecomputingGuard(const RecomputingGuard&) = delete;
  RecomputingGuard& operator=(const RecomputingGuard&) = delete;

 private:
  bool outer_unsets_new_buffers_;
};

/// Whether the second run that begins should find a module's buffer missing or None if the first run did. Only Python
/// can arrange that.
bool should_unset_new_buffers();

/// Fingerprints what a run saves for backward, and tells its subclass what the run is about to change. Used by the
/// thread that constructs it.
class Watcher : private Interceptor {
 public:
  /// With `only_notes_changes`, it neither hooks saved tensors nor takes checksums, and hides no operator from a scope.
  explicit Watcher(Fingerprints& fingerprints, bool only_notes_changes = false);

  void watch(c10::function_ref<void()> function);

 protected:
  /// The hash of `key` is unique within the run, and the same for the same tensor of another run.
  virtual std::shared_ptr<SavedTensor> save(const at::Tensor& tensor, Fingerprint key) = 0;

  virtual void before_read(const at::Tensor& /*tensor*/) {}
  /// The tensor may be given other memory or another shape. This also comes before `before_write`.
  virtual void before_new_data(const at::Tensor& tensor) = 0;
  /// An in-place operator is about to run. `set_`, `resize_` and their like don't change elements.
  virtual void before_write(const at::Tensor& tensor, bool changes_elements) = 0;
  /// `draw` is the same for the same call of another run, whatever the generator's state.
  virtual void before_draw(const at::Generator& generator, uint64_t draw) = 0;

  /// Unwinds the function with an exception, as soon as all that it has saved is complete.
  void stop();
  [[nodiscard]] bool has_stopped() const { return stopped_; }

  /// Whether the run did enough work after its last save to pay for an exception, and wrote to no tensor meanwhile.
  [[nodiscard]] bool has_skippable_tail() const;

  /// For messages: what is saving a tensor just now.
  [[nodiscard]] std::string saver() const;

  /// For the subclass's own reads, which would otherwise count as pointers that the function took.
  [[nodiscard]] PointerWatch::Trust trust() { return PointerWatch::Trust(pointers_); }

 private:
  /// An operator that the function called itself. Only these are fingerprinted, because the operators inside them vary
  /// with autocast's cache.
  struct Call {
    const c10::OperatorHandle& op;
    const OpRule& rule;
    Fingerprint fingerprint;
    uint64_t gradient_mask = 0;
    uint64_t saves = 0;
    bool fills_after_saving = false;
    bool is_opaque = false;  // its results don't follow from its fingerprint
    std::vector<at::Tensor> written;
  };

  void intercept(const OperatorCall& call) override;
  void run_outermost(const OperatorCall& call, const OpRule& rule);
  void run_kernel(const OperatorCall& call, const OpRule& rule);
  void read_arguments(const OperatorCall& call);
  Fingerprint read_argument(const at::Tensor& tensor, size_t index);
  Fingerprint read_elements(const at::Tensor& tensor, bool checks_opaque);
  void read_generator(const OperatorCall& call);
  void announce_writes(const OperatorCall& call, const OpRule& rule);
  void add_results(const OperatorCall& call);
  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor);
  uint64_t make_unique(uint64_t hash) { return hash_combine(hash, occurrences_[hash]++); }
  void unwind();

  Fingerprints& fingerprints_;
  bool only_notes_changes_;
  PointerWatch pointers_;
  int recomputing_depth_;
  BackwardId backward_ = current_backward();
  Call* call_ = nullptr;
  Fingerprint custom_saves_;  // all that was saved outside operators, by custom functions and inner checkpoints
  std::unordered_map<uint64_t, uint64_t> occurrences_;

  // The tail is what the run has done since its last save.
  int64_t tail_elements_ = 0;
  bool tail_writes_ = false;
  int64_t exposed_before_tail_ = 0;
  bool stopping_ = false;
  bool stopped_ = false;
};

/// A saved tensor's value, without the history that would make a cycle with the node that saves it.
class SavedValue {
 public:
  SavedValue() = default;
  explicit SavedValue(const at::Tensor& tensor)
      : data_(tensor.tensor_data()), original_(tensor.requires_grad() ? at::Tensor() : tensor) {}

  [[nodiscard]] bool defined() const { return data_.defined(); }

  /// The very tensor if it needs no gradient, so that a custom backward finds its Python type and attributes.
  [[nodiscard]] const at::Tensor& get() const;

 private:
  at::Tensor data_;
  at::Tensor original_;
};

/// Keeps a saved tensor as autograd would.
std::shared_ptr<SavedTensor> keep_saved(const at::Tensor& tensor);

}  // namespace slimgrad::detail
