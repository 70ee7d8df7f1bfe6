// One training step: from the first operator in a scope until its last graph is released.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "budget/memory_profile.h"
#include "budget/plan_cache.h"
#include "scope/report.h"
#include "scope/step_log.h"
#include "tape/tape.h"
#include "torch/intercept.h"
#include "torch/placement.h"

namespace slimgrad::detail {

class PackedTensor;
class ScopeState;

/// Owned by the tensors that it saved, and by the session while that is entered. Any thread may call it. Its life
/// is in step.cpp, its forward in step_forward.cpp and its backward in step_backward.cpp.
///
/// Note [Taking turns]
/// One thread at a time works on the tape, and never while the program's own operators run. Destructors, allocations
/// and write callbacks may come with Python's lock or inside a turn, so they never wait for one: they leave a message.
class Step final : public WriteListener, public PressureListener, public std::enable_shared_from_this<Step> {
 public:
  static std::shared_ptr<Step> start(const std::shared_ptr<ScopeState>& scope, c10::Device device);
  ~Step() override;

  /// Runs an operator that doesn't decompose, on plain tensors, and records it.
  void record(const OperatorCall& call, const OperatorInfo& info);

  /// An inner scope takes part: it can tighten the goal, and is told how the step went.
  void join(const std::shared_ptr<ScopeState>& scope);

  /// The program leaves the scope. Returns the error to throw if the budget can't be met.
  std::optional<BudgetError> end_forward();

  /// Stops counting and reports to the scopes. What is left of the graph still works.
  void finish();

  void keep(const at::Tensor& tensor);
  void end_block();  ///< See Note [Sharded blocks].
  [[nodiscard]] bool knows_history_of(const at::Tensor& tensor);

  /// Whether the next operator, or with `at_entry` the next forward, should start a new step.
  [[nodiscard]] bool is_spent(bool at_entry) const;
  [[nodiscard]] bool has_saved() const { return saved_bytes_ > 0; }
  /// Freeing a tensor in a turn can run the program's own code, such as a finaliser.
  [[nodiscard]] bool is_own_turn() const { return turn_owner_ == std::this_thread::get_id(); }
  [[nodiscard]] c10::Device device() const { return device_; }
  /// Nothing orders a replay against other streams, so their operators are left to PyTorch.
  [[nodiscard]] bool is_on_its_stream() const { return stream_ && current_stream(device_) == stream_; }
  [[nodiscard]] Report report();

  // For the saved tensors.
  at::Tensor unpack(SaveId id);
  void release(SaveId id, int64_t bytes) noexcept;

  /// An accelerator's backward ends on a thread where PyTorch only prints warnings. The bindings set a better way.
  static inline c10::WarningHandler* device_warning_handler = nullptr;

  void before_write(const c10::Storage& storage) override;
  void on_pressure(int64_t bytes) override;

 private:
  class Lock;
  struct DeferredEvent {
    SaveId released = plan::kNone;
    c10::Storage written;
    c10::Storage snapshot;
  };

  Step(const std::shared_ptr<ScopeState>& scope, c10::Device device);

  void leave_message(DeferredEvent message);
  void read_messages();
  void watch_pressure();
  bool back_off();
  void record_once(const OperatorCall& call, const OperatorInfo& info);
  void commit(Tape::Call& pending, c10::ArrayRef<c10::IValue> results,
              c10::ArrayRef<std::shared_ptr<PackedTensor>> saved, const ModulePath& place, size_t gradient_flags);
  void note_new_operators(const ModulePath& place, size_t gradient_flags);
  void begin_backward();
  void end_backward();
  [[nodiscard]] bool has_measured_twin() const;
  void judge();
  void sweep();
  void pause();
  void finish_in_turn();

  const c10::Device device_;
  std::optional<c10::Stream> stream_;                // none while a graph is captured
  std::vector<std::shared_ptr<ScopeState>> scopes_;  // the outermost first
  std::weak_ptr<WriteListener> as_listener_;

  std::mutex turn_mutex_;
  std::atomic<std::thread::id> turn_owner_;
  std::mutex message_mutex_;
  std::vector<DeferredEvent> messages_;
  std::atomic<bool> has_messages_ = false;

  MemoryProfile baselines_;
  std::optional<Tape> tape_;
  PlanMatch match_;
  std::vector<Signature> signatures_;
  std::vector<ModulePath> places_;
  bool has_backed_off_ = false;

  std::atomic<int64_t> op_count_ = 0;
  std::atomic<int64_t> saved_bytes_ = 0;
  std::atomic<int64_t> waiting_bytes_ = 0;
  std::atomic<bool> backward_has_run_ = false;
  std::atomic<bool> finished_ = false;
  bool forward_is_open_ = false;
  bool backward_is_prepared_ = false;
  int graph_task_ = -1;
  int64_t waiting_bytes_when_swept_ = std::numeric_limits<int64_t>::max();
  int64_t reported_peak_bytes_ = 0;
  std::optional<BudgetError> refusal_;
  std::optional<std::promise<FinishedStep>> log_entry_;
};

}  // namespace slimgrad::detail
