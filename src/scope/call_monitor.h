// Finding out, from its first and only run, whether code may be run again.
//
// Note [Code that we can't see]
// An extension's operator, a custom function and a compiled graph have kernels that no rule describes. They ask for
// mutable pointers whether they read or write, and may have side effects. A trial run would be no test, since it would
// itself repeat the side effects. So the real call is monitored:
//  - When it takes a pointer to an input, the input is hashed, and again when the call ends. The tape hears of a write
//    only if the two differ, so a kernel that merely reads doesn't end its inputs' histories.
//  - The ATen operators that it calls show whether it writes an older tensor, communicates or draws random numbers.
//    Draws from the default generator can be repeated from a private one.
// What this can't see is caught by the checksum of each replay.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "replay/checksum.h"
#include "scope/step.h"
#include "torch/intercept.h"

namespace slimgrad::detail {

/// Follows one call, on the thread that makes it. Calls nest.
class CallMonitor final : public Interceptor, public WriteListener, public std::enable_shared_from_this<CallMonitor> {
 public:
  enum class Kind {
    kExtension,  ///< It is replayed as a whole.
    kFunction,   ///< The operators inside it are recorded too, and serve wherever no pointer has ended their history.
    kCompiled,   ///< It is replayed as a whole, and allocates out of the dispatcher's sight.
  };

  /// An input that the call has changed, and a copy from before, if that is small and the call is compiled.
  struct WrittenInput {
    c10::Storage storage;
    c10::Storage old_contents;
  };

  CallMonitor(std::shared_ptr<Step> step, const OpRule& rule, Kind kind)
      : step_(std::move(step)), rule_(rule), kind_(kind) {}

  /// The call has returned. Tells the tape of the inputs that it wrote. The result has no `rerun` yet.
  OpaqueCall finish();
  /// Whether it did nothing that a second run would do again, apart from writing its inputs by pointer.
  [[nodiscard]] bool is_pure() const { return is_pure_; }
  [[nodiscard]] const std::vector<WrittenInput>& written_inputs() const { return written_inputs_; }

  void intercept(const OperatorCall& call) override;
  void before_write(const c10::Storage& storage) override;

  // What the rest of the scope asks about the calls under way on this thread.

  static bool is_in_call();
  static bool is_in_unrecorded_call();
  /// Whether the operators inside a call of this one must be seen, since they may be given a generator and it can't.
  static bool looks_into(const OpRule& rule) {
    return rule.draws && !rule.generator && !rule.dropout_probability && is_in_unrecorded_call();
  }
  /// Whether a monitor will tell `step` if the pointer to `storage` that is being taken was used for writing.
  static bool postpones_write(Step& step, const c10::Storage& storage);
  /// Comes before an operator inside a custom function is recorded. Returns why it can't be replayed, or nothing.
  static std::string_view before_recording(const OpRule& rule, Arguments arguments);

 private:
  friend class MonitoredCall;

  struct Input {
    c10::Storage storage;
    bool may_be_written = false;
    bool has_lent_pointer = false;
    std::optional<Checksum> checksum;  // from when it did
    c10::Storage old_contents;
    bool was_watched_by_tape = false;
    c10::Storage snapshot_for_tape;
  };

  void start(Arguments inputs, at::TensorList only_read);
  Input* find_input(const c10::Storage& storage);
  void settle(Input& input, bool is_written);
  void stop(bool has_failed);
  [[nodiscard]] uint64_t hash_of_default_generator() const;
  void note_draw(const OpRule& rule, Arguments arguments);

  const std::shared_ptr<Step> step_;
  const OpRule& rule_;
  const Kind kind_;
  CallMonitor* outer_ = nullptr;
  std::optional<InterceptGuard> intercepting_;
  std::mutex mutex_;  // of the inputs: a kernel may take its pointers on another thread
  std::vector<Input> inputs_;
  std::vector<WrittenInput> written_inputs_;
  ska::flat_hash_set<const c10::StorageImpl*> new_storages_;  // a live, older storage can't share an address
  bool is_pure_ = true;
  bool compares_inputs_ = true;
  uint64_t default_generator_hash_ = 0;  // after the last draw that was seen
  at::Generator drawn_from_;
  at::Generator before_first_draw_;
  Cost cost_;
};

/// Monitors the thread while it lives, or until `finish`.
class MonitoredCall {
 public:
  MonitoredCall(std::shared_ptr<Step> step, const OpRule& rule, Arguments inputs, CallMonitor::Kind kind,
                at::TensorList only_read = {});
  ~MonitoredCall();
  MonitoredCall(const MonitoredCall&) = delete;
  MonitoredCall& operator=(const MonitoredCall&) = delete;

  CallMonitor* operator->() const { return monitor_.get(); }

 private:
  std::shared_ptr<CallMonitor> monitor_;
};

}  // namespace slimgrad::detail
