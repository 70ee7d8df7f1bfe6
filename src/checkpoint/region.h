// The graph of a checkpointed call is the one that plain PyTorch builds, which is why its gradients are the same bit
// for bit. Only the tensors that it saves are missing: each is a Slot, which a second run of the function fills.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <slimgrad/checkpoint.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "checkpoint/fingerprints.h"
#include "checkpoint/stored_inputs.h"
#include "replay/undo_log.h"
#include "torch/forward_state.h"

namespace slimgrad::detail {

/// What the regions of one layer have done.
struct RegionCounters {
  std::atomic<int64_t> held{0};
  std::atomic<int64_t> recomputed{0};
  std::atomic<int64_t> last_saved_bytes{0};
};

struct RegionOptions {
  bool cpu_offload = false;
  /// The call's graph keeps its saved tensors. The region only notes what `run_again` needs.
  bool keeps_saved = false;
  std::shared_ptr<RegionCounters> counters;
};

/// One call of a checkpointed function. Its slots own it, and may be unpacked on any thread.
class Region : public std::enable_shared_from_this<Region> {
 public:
  /// Calls `first`. Returns null where nothing can be dropped: without grad mode, under transforms, with dual tensors.
  static std::shared_ptr<Region> run(at::TensorList inputs, c10::function_ref<void()> first, Rerun again,
                                     RegionOptions options);

  Region(at::TensorList inputs, Rerun again, RegionOptions options);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  /// Whether the graph needs nothing of this region.
  [[nodiscard]] bool is_empty() const;

  /// Runs the function again, and fills the slots that it reproduces.
  void recompute() { run_second({}, again_); }

  /// Calls `function` with the stored inputs, in the state in which the first run began, and restores the present one.
  void run_again(const Rerun& function) { run_second({.fills_slots = false}, function); }

  /// Lets go of the graph that computed the inputs.
  void detach_inputs();

 private:
  friend at::Tensor parameter_behind(const SavedTensor& saved);
  struct Slot;
  class FirstRun;
  class SecondRun;

  /// How a second run is set up. See `refill`.
  struct Attempt {
    bool fills_slots = true;
    bool rewinds_tensors = true;
    bool replays_draws = false;
    bool unsets_new_buffers = false;
  };

  void run_second(const Attempt& attempt, const Rerun& function);
  at::Tensor unpack(Slot& slot);
  void refill(const Slot& needed);
  void release_after_reading(Slot& slot);
  void release_values();
  [[nodiscard]] std::vector<std::shared_ptr<Slot>> live_slots() const;

  Rerun again_;
  RegionOptions options_;
  StoredInputs inputs_;
  ForwardState state_;
  Fingerprints fingerprints_;
  UndoLog undo_log_;
  std::unordered_map<uint64_t, at::Generator> draws_;  // the state before each random operator of the first run
  std::vector<const void*> freed_;                     // the storages that the first run left empty
  bool held_ = false;
  bool may_stop_early_ = false;

  std::recursive_mutex mutex_;
  bool running_ = false;
  bool recomputed_ = false;  // until then, a value in a slot is the first run's, and must not be released
  std::vector<std::weak_ptr<Slot>> slots_;
  const GraphNode* reader_ = nullptr;  // the node that read the slots in `read_`
  std::vector<std::weak_ptr<Slot>> read_;
};

/// The trainable leaf that `saved` stands for, if it is a region's slot and the leaf hasn't changed. Else undefined.
at::Tensor parameter_behind(const SavedTensor& saved);

}  // namespace slimgrad::detail
