#include "checkpoint/watcher.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <slimgrad/bytes.h>
#include <slimgrad/checkpoint.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <stdexcept>
#include <utility>

#include "replay/generators.h"
#include "torch/forward_state.h"
#include "torch/identity.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

// Unwinding through Python costs about as much as computing this many elements.
constexpr int64_t kLeastSkippedElements = 65536;
// Of a larger table, such as an embedding's, only the rows that are looked up get a checksum.
constexpr int64_t kLargestWholeTableBytes = 1_MiB;

thread_local int recomputing_depth = 0;
thread_local bool unsets_new_buffers_now = false;

class KeptSavedTensor final : public SavedTensor {
 public:
  explicit KeptSavedTensor(const at::Tensor& tensor) : value_(tensor), version_(tensor) {}

  at::Tensor unpack() override {
    version_.enforce();
    return value_.get();
  }

 private:
  SavedValue value_;
  VersionCheck version_;
};

// Python's graph holds on to a hook long after the run that it belongs to, so the hook can't be the Watcher itself.
struct WatcherHook final : SavedTensorHook {
  std::function<std::shared_ptr<SavedTensor>(const at::Tensor&)> target;
  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override { return target(tensor); }
};

template <typename Visit>
void for_each_leaf(const c10::IValue& value, const Visit& visit) {
  if (!value.isList()) return visit(value);
  for (const c10::IValue& item : value.toListRef()) for_each_leaf(item, visit);
}

bool is_composite_call(const OperatorCall& call) {
  return call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

/// Whether the operator gives no tensor and changes none, like `item` and `record_stream`.
bool only_inspects(const c10::FunctionSchema& schema) {
  return !schema.is_mutable() && std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::BoolType || result.type()->kind() == c10::TypeKind::NumberType;
  });
}

void check_repeatable(const OperatorCall& call, const OpRule& rule) {
  if (!rule.has_own_random_state) return;
  const c10::FunctionSchema& schema = call.op.schema();
  const auto argument = [&](std::string_view name) { return call.arguments()[*schema.argumentIndexWithName(name)]; };
  TORCH_CHECK(argument("dropout").toDouble() == 0 || !argument("train").toBool(),
              "slimgrad.checkpoint: ", schema.name(), " with dropout=", argument("dropout").toDouble(),
              " can't draw the same mask twice. Stack single-layer RNNs with Dropout between them, or run this one "
              "outside the checkpoint.");
}

}  // namespace

RecomputingGuard::RecomputingGuard(bool unsets_new_buffers)
    : outer_unsets_new_buffers_(std::exchange(unsets_new_buffers_now, unsets_new_buffers)) {
  ++recomputing_depth;
}

RecomputingGuard::~RecomputingGuard() {
  --recomputing_depth;
  unsets_new_buffers_now = outer_unsets_new_buffers_;
}

bool should_unset_new_buffers() {
  return unsets_new_buffers_now;
}

const at::Tensor& SavedValue::get() const {
  // Sharding may have swapped the original's memory for an empty placeholder since.
  const bool is_intact = original_.defined() && !original_.requires_grad() &&
                         (!is_plain(data_) || (is_plain(original_) && is_same_view(original_, data_)));
  return is_intact ? original_ : data_;
}

std::shared_ptr<SavedTensor> keep_saved(const at::Tensor& tensor) {
  return std::make_shared<KeptSavedTensor>(tensor);
}

Watcher::Watcher(Fingerprints& fingerprints, bool only_notes_changes)
    : fingerprints_(fingerprints), only_notes_changes_(only_notes_changes), recomputing_depth_(recomputing_depth) {}

void Watcher::watch(c10::function_ref<void()> function) {
  const auto hook = std::make_shared<WatcherHook>();
  hook->target = [this](const at::Tensor& tensor) { return pack(tensor); };
  const auto unhook = c10::make_scope_exit([&] { hook->target = keep_saved; });
  std::optional<SavedTensorHookGuard> hooked;
  if (!only_notes_changes_) hooked.emplace(hook);
  const InterceptGuard intercepted(*this);
  function();
}

void Watcher::intercept(const OperatorCall& call) {
  if (recomputing_depth != recomputing_depth_) return call.proceed();
  if (is_traced()) return call.proceed_unseen();
  const OpRule& rule = rule_of(call.op);
  if (call_ != nullptr) return run_kernel(call, rule);
  if (stopping_) unwind();
  // A composite view operator, such as `reshape`, may copy instead.
  if (!rule.is_view || is_composite_call(call)) return run_outermost(call, rule);
  if (rule.detaches) fingerprints_.add_detached(call.arguments()[0].toTensor());
  only_notes_changes_ ? call.proceed() : call.proceed_unseen();
}

void Watcher::run_outermost(const OperatorCall& call, const OpRule& rule) {
  const c10::FunctionSchema& schema = call.op.schema();
  Call current{.op = call.op,
               .rule = rule,
               .fingerprint = {hash_bytes(schema.overload_name(), hash_bytes(schema.name()))},
               .fills_after_saving = !rule.is_aten,
               // An extension can say with a tag that its operator doesn't repeat, as atomic sums don't.
               .is_opaque = !rule.is_builtin && rule.repeats_on != Devices::kNone};
  call_ = &current;
  const auto leave = c10::make_scope_exit([this] { call_ = nullptr; });
  std::optional<PointerWatch::Trust> trusted(std::in_place, pointers_);
  read_arguments(call);
  if (rule.draws) read_generator(call);
  if (!rule.is_builtin) trusted.reset();
  run_kernel(call, rule);
  if (!trusted) trusted.emplace(pointers_);
  add_results(call);
}

// Composite operators are entered for the writes and the convolutions inside them, and extensions' operators also for
// the buffers that they allocate.
void Watcher::run_kernel(const OperatorCall& call, const OpRule& rule) {
  announce_writes(call, rule);
  if (only_notes_changes_) return call.proceed();
  check_repeatable(call, rule);
  if (rule.may_be_tuned && at::globalContext().benchmarkCuDNN()) {
    // Each thread times the algorithms for itself, and an accelerator's backward has a thread of its own.
    for_each_tensor(call.arguments(), [&](const at::Tensor& tensor) { call_->is_opaque |= !tensor.is_cpu(); });
  }
  is_composite_call(call) || !rule.is_builtin ? call.proceed() : call.proceed_unseen();
  if (rule.only_allocates() && (&rule == &call_->rule || !call_->rule.is_builtin)) {
    zero_uninitialised(call.results());
  }
}

void Watcher::read_arguments(const OperatorCall& call) {
  const auto arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    call_->fingerprint.hash += i;
    for_each_leaf(arguments[i], [&](const c10::IValue& leaf) {
      const bool is_tensor = leaf.isTensor() && leaf.toTensor().defined();
      const Fingerprint argument = is_tensor ? read_argument(leaf.toTensor(), i) : Fingerprint{hash_of_scalar(leaf)};
      call_->fingerprint = fingerprints_.combine(call_->fingerprint, argument);
      if (is_tensor) call_->gradient_mask = hash_combine(call_->gradient_mask, leaf.toTensor().requires_grad() ? 1 : 0);
    });
  }
}

Fingerprint Watcher::read_argument(const at::Tensor& tensor, size_t index) {
  const OpRule& rule = call_->rule;
  const ArgumentUse use = rule.uses[index];
  if (use == ArgumentUse::kReads) before_read(tensor);
  if (use == ArgumentUse::kShapeOnly || (rule.is_builtin && only_inspects(call_->op.schema()))) {
    return fingerprints_.of_shape(tensor, /*is_read=*/false);
  }
  // Initialisation writes a lazy weight, or reads it outside grad mode.
  if (c10::GradMode::is_enabled() && std::ranges::count(rule.declared_writes, index) == 0) {
    fingerprints_.end_lazy_initialization(tensor);
  }
  if (only_notes_changes_) return fingerprints_.of_shape(tensor, /*is_read=*/true);

  if (!fingerprints_.has_history(tensor)) {
    const bool is_large_table = rule.gathers && index == 0 && is_plain(tensor) && fingerprints_.is_captured(tensor) &&
                                bytes_of(tensor) > kLargestWholeTableBytes;
    const bool hides_elements = !is_plain(tensor) && tensor.layout() == at::kStrided;
    call_->is_opaque |= is_large_table || hides_elements;
    if (is_large_table) return fingerprints_.of_shape(tensor, /*is_read=*/true);
  }
  const Fingerprint fingerprint = read_elements(tensor, /*checks_opaque=*/!rule.has_effects);
  if (rule.has_effects) fingerprints_.add_unseen_write(tensor);  // a collective writes later, on another thread
  return fingerprint;
}

Fingerprint Watcher::read_elements(const at::Tensor& tensor, bool checks_opaque) {
  using enum PointerWatch::OnPointer;
  pointers_.watch(tensor, fingerprints_.has_history(tensor) ? kCompare : kAssumeWrite);
  if (pointers_.was_written(tensor)) fingerprints_.add_unseen_write(tensor);
  return fingerprints_.of(tensor, checks_opaque);
}

void Watcher::read_generator(const OperatorCall& call) {
  const at::Generator generator = generator_of_call(call.arguments());
  before_draw(generator, make_unique(call_->fingerprint.hash));
  call_->fingerprint.hash = hash_combine(call_->fingerprint.hash, hash_of_state(generator));
  call_->fills_after_saving = true;  // as RReLU does with its noise
}

void Watcher::announce_writes(const OperatorCall& call, const OpRule& rule) {
  const auto arguments = call.arguments();
  if (call.announces_assignment()) {
    const at::Tensor& assigned = arguments[0].toTensor();
    if (assigned.sym_numel() == 0) fingerprints_.add_lazy(arguments[1].toTensor());
    return before_new_data(assigned);
  }
  for (const size_t index : rule.written_by(arguments)) {
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      if (!fingerprints_.knows(tensor)) return;  // a temporary of the outermost operator
      before_new_data(tensor);
      before_write(tensor, /*changes_elements=*/!call.op.hasTag(at::Tag::inplace_view));
      call_->written.push_back(tensor);
      call_->fills_after_saving = true;
      tail_writes_ = true;
    });
  }
}

void Watcher::add_results(const OperatorCall& call) {
  using enum PointerWatch::OnPointer;
  for (const at::Tensor& tensor : call_->written) {
    fingerprints_.add_write(tensor, call_->fingerprint);
    pointers_.note_known_write(tensor);
    if (call_->is_opaque) fingerprints_.add_unseen_write(tensor);
  }
  uint64_t index = 0;
  for_each_tensor(call.results(), [&](const at::Tensor& result) {
    const bool is_new = !fingerprints_.knows(result);
    fingerprints_.add_result(result, fingerprints_.combine(call_->fingerprint, {index++}));
    tail_elements_ += result.sym_numel().maybe_as_int().value_or(0);
    if (!is_new || only_notes_changes_) return;
    if (call_->is_opaque) fingerprints_.add_unseen_write(result);
    pointers_.watch(result, call_->is_opaque || call_->rule.work == Work::kAllocation ? kAssumeWrite : kCompare);
  });
}

std::shared_ptr<SavedTensor> Watcher::pack(const at::Tensor& tensor) {
  const PointerWatch::Trust trusted(pointers_);
  Fingerprint key;
  if (call_ == nullptr) {
    key = custom_saves_ = fingerprints_.combine(custom_saves_, read_elements(tensor, /*checks_opaque=*/true));
  } else {
    // What an operator saves follows from its arguments and from which of them need a gradient.
    const uint64_t place = hash_combine(call_->gradient_mask, call_->saves++);
    key = fingerprints_.combine(call_->fingerprint, {hash_combine(place, hash_of_shape(tensor))});
    if (call_->is_opaque && !call_->rule.is_builtin && !call_->rule.has_effects && !fingerprints_.knows(tensor)) {
      key = fingerprints_.combine(key, fingerprints_.of_elements(tensor));
    }
  }
  tail_elements_ = 0;
  tail_writes_ = false;
  exposed_before_tail_ = pointers_.exposed_count();
  return save(tensor, {make_unique(key.hash), key.on_device});
}

void Watcher::stop() {
  stopping_ = true;
  if (call_ != nullptr && !call_->fills_after_saving) unwind();
}

void Watcher::unwind() {
  // An exception in a backward that the function runs itself would leave tasks in the engine's queue.
  if (current_backward() != backward_) return;
  stopping_ = false;  // the code that cleans up on the way out may call operators
  stopped_ = true;
  throw std::runtime_error("slimgrad.checkpoint: the second run has all that backward needs, and stops here");
}

bool Watcher::has_skippable_tail() const {
  return tail_elements_ >= kLeastSkippedElements && !tail_writes_ && pointers_.exposed_count() == exposed_before_tail_;
}

std::string Watcher::saver() const {
  return call_ != nullptr ? call_->op.schema().name() : "a custom function or an inner checkpoint";
}

}  // namespace slimgrad::detail

bool slimgrad::is_recomputing() {
  return detail::recomputing_depth > 0;
}
