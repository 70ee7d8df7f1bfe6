#include "checkpoint/region.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <exception>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "checkpoint/watcher.h"
#include "replay/generators.h"
#include "torch/autograd_state.h"
#include "torch/identity.h"

namespace slimgrad::detail {
namespace {

c10::DeviceType main_device_type(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu() && !tensor.is_meta()) return tensor.device().type();
  }
  return c10::kCPU;
}

// Up front, because the function may seed them, or draw from them, without calling an operator.
void record_default_generators(UndoLog& undo_log, at::TensorList inputs) {
  undo_log.record_generator(at::globalContext().defaultGenerator(c10::kCPU));
  for (const at::Tensor& input : inputs) {
    if (!input.is_cpu() && !input.is_meta())
      undo_log.record_generator(at::globalContext().defaultGenerator(input.device()));
  }
}

void check_not_freed(const at::Tensor& tensor) {
  TORCH_CHECK(!is_freed(tensor), "slimgrad.checkpoint: backward needs a ", tensor.scalar_type(), " tensor of sizes ",
              tensor.sizes(),
              " whose storage was freed after forward. Refill it before the gradient reaches the checkpointed "
              "function, or in a forward pre-hook inside it.");
}

}  // namespace

struct Region::Slot final : SavedTensor, std::enable_shared_from_this<Slot> {
  Slot(std::shared_ptr<Region> owner, const at::Tensor& tensor, Fingerprint slot_key, std::string saved_by)
      : region(std::move(owner)), key(slot_key), saver(std::move(saved_by)), version(tensor), value(tensor) {}

  at::Tensor unpack() override { return region->unpack(*this); }

  std::shared_ptr<Region> region;
  Fingerprint key;
  std::string saver;
  VersionCheck version;
  SavedValue value;  // set until the first run ends, since the function may take a gradient itself

  // Where the first run's tensor was. If the program still holds it, backward reads that one, as plain PyTorch does,
  // with whatever has been written to it through `.data`.
  std::optional<WeakStorage> first_storage;
  View first_view;

  std::optional<WeakTensor> parameter;  // see `parameter_behind`
};

class Region::FirstRun final : public Watcher {
 public:
  explicit FirstRun(Region& region) : Watcher(region.fingerprints_, region.options_.keeps_saved), region_(region) {}

  void run(at::TensorList inputs, c10::function_ref<void()> function) {
    for (const at::Tensor& input : inputs) region_.fingerprints_.add_input(input);
    record_default_generators(region_.undo_log_, inputs);
    watch(function);  // if it throws, what it saved stays kept
    if (region_.slots_.empty() && !region_.options_.counters && !region_.options_.keeps_saved) return;

    const int64_t plain_bytes = saved_activation_bytes();
    region_.release_values();
    region_.may_stop_early_ = has_skippable_tail();
    region_.undo_log_.forget_dead();
    const PointerWatch::Trust trusted = trust();
    region_.fingerprints_.end_first_run(/*takes_checksums=*/!region_.options_.keeps_saved);
    for (const c10::Storage& storage : region_.fingerprints_.storages()) {
      if (storage.sym_nbytes() == 0) region_.freed_.push_back(storage_of(storage));
    }
    region_.inputs_.store(region_.options_.cpu_offload);
    if (const auto& counters = region_.options_.counters) {
      region_.held_ = true;
      ++counters->held;
      counters->last_saved_bytes = std::max<int64_t>(0, plain_bytes - region_.inputs_.kept_bytes());
    }
  }

 private:
  std::shared_ptr<SavedTensor> save(const at::Tensor& tensor, Fingerprint key) override {
    auto slot = std::make_shared<Slot>(region_.shared_from_this(), tensor, key, saver());
    if (is_plain(tensor) && tensor.requires_grad() && !region_.fingerprints_.is_captured(tensor)) {
      slot->first_storage = tensor.storage().getWeakStorageImpl();
      slot->first_view = View(tensor);
    }
    if (tensor.requires_grad() && tensor.is_leaf()) slot->parameter.emplace(tensor.getIntrusivePtr());
    region_.slots_.push_back(slot);
    return slot;
  }

  void before_write(const at::Tensor& tensor, bool changes_elements) override {
    if (!region_.fingerprints_.is_captured(tensor)) return region_.inputs_.protect(tensor);
    region_.undo_log_.record_version(tensor);
    // Compiled code allocates without an operator, and passes its buffers as `out=`. What nobody read needs no copy.
    if (changes_elements && region_.fingerprints_.was_read(tensor)) region_.undo_log_.record_contents(tensor);
  }

  void before_new_data(const at::Tensor& tensor) override {
    if (region_.fingerprints_.is_captured(tensor)) region_.undo_log_.record_data(tensor);
  }

  void before_draw(const at::Generator& generator, uint64_t draw) override {
    region_.undo_log_.record_generator(generator);
    region_.draws_.emplace(draw, snapshot_of(generator));
  }

  // Weights and other captured tensors don't count: they are there whether or not autograd saves them.
  [[nodiscard]] int64_t saved_activation_bytes() const {
    int64_t bytes = 0;
    std::unordered_set<const void*> counted;
    for (const auto& slot : region_.live_slots()) {
      const at::Tensor& value = slot->value.get();
      if (!is_plain(value) || region_.fingerprints_.is_captured(value)) continue;
      if (counted.insert(memory_id(value)).second) bytes += bytes_of(value.storage());
    }
    return bytes;
  }

  Region& region_;
};

class Region::SecondRun final : public Watcher {
 public:
  SecondRun(Region& region, Fingerprints& fingerprints, const Attempt& attempt)
      : Watcher(fingerprints), region_(region), fingerprints_(fingerprints), attempt_(attempt) {
    if (!attempt.fills_slots) return;
    for (auto& slot : region.live_slots()) {
      if (!slot->value.defined()) missing_.emplace(slot->key.hash, std::move(slot));
    }
  }

  void run(const std::vector<at::Tensor>& inputs, const Rerun& function) {
    for (const at::Tensor& input : inputs) fingerprints_.add_input(input);
    const auto restore = c10::make_scope_exit([this] {
      present_.rewind_generators(nullptr);
      present_.rewind_tensors(nullptr);
    });
    record_storages();
    region_.undo_log_.rewind_generators(&present_);
    if (attempt_.rewinds_tensors) region_.undo_log_.rewind_tensors(&present_);
    try {
      watch([&] { function(inputs); });
    } catch (const std::exception&) {
      if (!has_stopped()) throw;  // on its way through user code, the stop may have become any exception
    }
    if (!fingerprints_.device_checksums().all_equal(to_compare_)) return;
    for (auto& [slot, value] : recomputed_) {
      const c10::Storage first(slot->first_storage ? slot->first_storage->lock() : nullptr);
      const at::Tensor survivor = first ? slot->first_view.of(first) : at::Tensor();
      slot->value = survivor.defined() && !is_freed(survivor) ? SavedValue(survivor) : std::move(value);
    }
  }

 private:
  void record_storages() {
    for (const c10::Storage& storage : region_.fingerprints_.storages()) {
      const void* id = storage_of(storage);
      if (storage.sym_nbytes() == 0) {
        empty_.insert(id);
      } else if (std::ranges::find(region_.freed_, id) != region_.freed_.end()) {
        present_.record_allocation(storage);  // a hook has refilled it for backward, and the function frees it
      }
    }
  }

  std::shared_ptr<SavedTensor> save(const at::Tensor& tensor, Fingerprint key) override {
    if (const auto found = missing_.find(key.hash); found != missing_.end()) {
      to_compare_.emplace_back(found->second->key.on_device, key.on_device);
      recomputed_.emplace_back(found->second, tensor);
      missing_.erase(found);
      if (missing_.empty() && region_.may_stop_early_) stop();
    }
    return keep_saved(tensor);
  }

  void before_read(const at::Tensor& tensor) override { check_not_freed(tensor); }

  // A tensor that the first run never met may be this run's own, allocated without an operator, so its write isn't
  // undone. Nor is that of a freed storage which the function refills.
  void before_write(const at::Tensor& tensor, bool changes_elements) override {
    if (!region_.fingerprints_.knows(tensor)) return;
    present_.record_version(tensor);
    present_.record_history(tensor);
    if (changes_elements && !empty_.contains(memory_id(tensor))) present_.record_contents(tensor);
  }

  void before_new_data(const at::Tensor& tensor) override {
    if (region_.fingerprints_.knows(tensor)) present_.record_data(tensor);
  }

  void before_draw(const at::Generator& generator, uint64_t draw) override {
    present_.record_generator(generator);
    const auto first = region_.draws_.find(draw);
    if (attempt_.replays_draws && first != region_.draws_.end()) restore_generator(generator, first->second);
  }

  Region& region_;
  Fingerprints& fingerprints_;
  Attempt attempt_;
  UndoLog present_;  // how things stood when this run began
  std::unordered_map<uint64_t, std::shared_ptr<Slot>> missing_;
  std::vector<std::pair<std::shared_ptr<Slot>, SavedValue>> recomputed_;
  std::vector<std::pair<ChecksumGraph::NodeId, ChecksumGraph::NodeId>> to_compare_;
  std::unordered_set<const void*> empty_;
};

std::shared_ptr<Region> Region::run(at::TensorList inputs, c10::function_ref<void()> first, Rerun again,
                                    RegionOptions options) {
  // Tangents are gone by the time of backward, so a second run couldn't give back what their graph saves.
  if (!c10::GradMode::is_enabled() || !saved_tensor_hooks_allowed() || is_transformed() || is_traced() ||
      has_dual_level()) {
    first();
    return nullptr;
  }
  auto region = std::make_shared<Region>(inputs, std::move(again), std::move(options));
  FirstRun(*region).run(inputs, first);
  return region;
}

Region::Region(at::TensorList inputs, Rerun again, RegionOptions options)
    : again_(std::move(again)),
      options_(std::move(options)),
      inputs_(inputs),
      state_(main_device_type(inputs)),
      fingerprints_(/*inputs_come_back_as_copies=*/has_saved_tensor_hook()) {}

Region::~Region() {
  if (held_) --options_.counters->held;
}

bool Region::is_empty() const {
  return std::ranges::all_of(slots_, [](const auto& slot) { return slot.expired(); });
}

std::vector<std::shared_ptr<Region::Slot>> Region::live_slots() const {
  std::vector<std::shared_ptr<Slot>> slots;
  for (const auto& weak : slots_) {
    if (auto slot = weak.lock()) slots.push_back(std::move(slot));
  }
  return slots;
}

void Region::detach_inputs() {
  const std::scoped_lock lock(mutex_);
  inputs_.detach();
}

void Region::run_second(const Attempt& attempt, const Rerun& function) {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!running_,
              "slimgrad.checkpoint: the second run of the function takes a gradient through the graph of the first. "
              "Detach the tensors that the function keeps from one call to the next.");
  running_ = true;
  const auto finish = c10::make_scope_exit([this] { running_ = false; });
  const ForwardState::Guard state(state_);
  const std::vector<at::Tensor> inputs = inputs_.load();
  const RecomputingGuard recomputing(attempt.unsets_new_buffers);
  Fingerprints fingerprints = fingerprints_.for_second_run();
  SecondRun(*this, fingerprints, attempt).run(inputs, function);
  if (options_.counters) ++options_.counters->recomputed;
}

at::Tensor Region::unpack(Slot& slot) {
  slot.version.enforce();
  const std::scoped_lock lock(mutex_);
  const bool was_missing = !slot.value.defined();
  if (was_missing) refill(slot);
  at::Tensor value = slot.value.get();
  check_not_freed(value);
  if (recomputed_ && is_in_backward()) {
    release_after_reading(slot);
  } else if (was_missing) {
    release_values();
  }
  return value;
}

void Region::refill(const Slot& needed) {
  recomputed_ = true;
  if (is_in_backward()) {  // for the slots that this backward doesn't reach
    at_end_of_backward([weak = weak_from_this()] {
      if (const auto region = weak.lock()) region->release_values();
    });
  }
  recompute();
  // Some functions take another path the second time. Each retry suits one kind, and the fingerprints check them all.
  const auto retry = [&](const Attempt& attempt) {
    if (!needed.value.defined()) run_second(attempt, again_);
  };
  // A function that updates a buffer only when it isn't recomputing expects to find it updated.
  if (undo_log_.has_tensors()) retry({.rewinds_tensors = false});
  // A lazy layer drew its weights in the first run, which shifted the random numbers of all that followed.
  if (draws_.size() > 1) retry({.replays_draws = true});
  // A module set a buffer that was None, and now takes its branch for a buffer that is set.
  retry({.replays_draws = true, .unsets_new_buffers = true});
  if (needed.value.defined()) return;

  release_values();
  for (const auto& slot : live_slots()) slot->version.enforce();
  TORCH_CHECK(false,
              "slimgrad.checkpoint: mismatch between the two runs of the function: the second didn't recompute the "
              "tensor that ",
              needed.saver,
              " saved in the first. Something that it reads differs since forward: a tensor changed in place or "
              "replaced, a flag such as `training` or `requires_grad`, a cache that it appends to, random numbers "
              "from outside PyTorch, or a custom kernel's own state. Pass that as an argument, or leave it unchanged "
              "until backward is over.",
              at::globalContext().benchmarkCuDNN()
                  ? " With cudnn.benchmark, backward's thread may also have chosen another algorithm: turn that off, "
                    "or call backward under torch.autograd.set_multithreading_enabled(False)."
                  : "");
}

// A node releases its slots once it has run, unless the graph is retained. Then they are emptied when the next node
// starts to read, and no sooner: a custom function may read its saved tensors twice.
void Region::release_after_reading(Slot& slot) {
  if (!backward_keeps_graph()) return;
  const GraphNode* reader = running_node();
  if (std::exchange(reader_, reader) != reader) {
    for (const auto& weak : std::exchange(read_, {})) {
      if (const auto earlier = weak.lock()) earlier->value = {};
    }
  }
  read_.push_back(slot.weak_from_this());
}

void Region::release_values() {
  const std::scoped_lock lock(mutex_);
  for (const auto& slot : live_slots()) slot->value = {};
  read_.clear();
}

at::Tensor parameter_behind(const SavedTensor& saved) {
  const auto* const slot = dynamic_cast<const Region::Slot*>(&saved);
  return slot != nullptr && slot->parameter && slot->version.passes() ? at::Tensor(slot->parameter->lock())
                                                                      : at::Tensor();
}

void run_checkpointed(at::TensorList inputs, c10::function_ref<void()> first, Rerun again) {
  Region::run(inputs, first, std::move(again), {});
}

}  // namespace slimgrad::detail
