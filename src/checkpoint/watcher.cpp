#include "checkpoint/watcher.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <slimgrad/checkpoint.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "replay/generators.h"
#include "torch/forward_state.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail {
namespace {

// Unwinding through Python costs about as much as computing this many elements.
constexpr int64_t kLeastSkippedElements = 65536;

thread_local int recomputing_depth = 0;

class KeptSavedTensor final : public SavedTensor {
 public:
  explicit KeptSavedTensor(const at::Tensor& tensor) : data_(tensor.tensor_data()), version_(tensor) {}

  at::Tensor unpack() override {
    version_.enforce();
    return data_;
  }

 private:
  at::Tensor data_;
  VersionCheck version_;
};

// Python's graph holds on to a hook long after the run that it belongs to.
struct WatcherHook final : SavedTensorHook {
  std::function<std::shared_ptr<SavedTensor>(const at::Tensor&)> target;
  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override { return target(tensor); }
};

template <typename Visit>
void for_each_leaf(const c10::IValue& value, const Visit& visit) {
  if (!value.isList()) return visit(value);
  for (const c10::IValue& item : value.toListRef()) for_each_leaf(item, visit);
}

bool is_defined_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

bool name_contains(const c10::FunctionSchema& schema, std::string_view part) {
  return schema.name().find(part) != std::string::npos;
}

bool is_composite_call(const OperatorCall& call) {
  return call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

// Composite operators such as `reshape` may copy instead.
bool only_makes_views(const OperatorCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  return !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr && !schema.is_mutable() &&
         !is_composite_call(call);
}

// The batch norm family updates running statistics although its schemas don't say so.
bool writes_argument(const OperatorCall& call, size_t index) {
  const c10::FunctionSchema& schema = call.op.schema();
  const c10::Argument& argument = schema.arguments()[index];
  if (argument.alias_info() != nullptr) return argument.alias_info()->isWrite();
  if (!argument.name().starts_with("running_") || !name_contains(schema, "batch_norm")) return false;
  if (name_contains(schema, "backward")) return false;
  const auto training = schema.argumentIndexWithName("training");
  return !training || call.arguments()[*training].toBool();
}

Fingerprints::Use use_of_argument(const c10::FunctionSchema& schema, size_t index) {
  using Use = Fingerprints::Use;
  const c10::Argument& argument = schema.arguments()[index];
  const std::string& name = schema.name();
  if (argument.is_out()) return Use::kShapeOnly;
  if (!name.starts_with("aten::")) return Use::kMayRead;  // collectives fill their arguments without saying so
  if (index == 0 && (name.ends_with("_like") || name.starts_with("aten::new_"))) return Use::kShapeOnly;
  const bool only_asks = schema.returns().empty() || schema.returns()[0].type()->kind() == c10::TypeKind::BoolType;
  return argument.alias_info() != nullptr || only_asks ? Use::kMayRead : Use::kReads;
}

// These draw from a state of their own on the device, which no generator can rewind.
void check_repeatable(const OperatorCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  if (schema.name() != "aten::_cudnn_rnn" && schema.name() != "aten::miopen_rnn") return;
  const auto argument = [&](std::string_view name) { return call.arguments()[*schema.argumentIndexWithName(name)]; };
  TORCH_CHECK(argument("dropout").toDouble() == 0 || !argument("train").toBool(),
              "slimgrad.checkpoint: ", schema.name(), " with dropout=", argument("dropout").toDouble(),
              " can't draw the same mask twice. Stack single-layer RNNs with Dropout between them, or run this one "
              "outside the checkpoint.");
}

}  // namespace

RecomputingGuard::RecomputingGuard() {
  ++recomputing_depth;
}

RecomputingGuard::~RecomputingGuard() {
  --recomputing_depth;
}

std::shared_ptr<SavedTensor> keep_saved(const at::Tensor& tensor) {
  return std::make_shared<KeptSavedTensor>(tensor);
}

Watcher::Watcher(Fingerprints& fingerprints)
    : fingerprints_(fingerprints),
      recomputing_depth_(recomputing_depth),
      graph_task_(torch::autograd::get_current_graph_task_id()) {}

void Watcher::watch(c10::function_ref<void()> function) {
  const auto hook = std::make_shared<WatcherHook>();
  hook->target = [this](const at::Tensor& tensor) { return pack(tensor); };
  const auto unhook = c10::make_scope_exit([&] { hook->target = keep_saved; });
  const SavedTensorHookGuard hooked(hook);
  const InterceptGuard intercepted(*this);
  function();
}

void Watcher::intercept(const OperatorCall& call) {
  if (recomputing_depth != recomputing_depth_) return call.proceed();
  if (is_traced()) return call.proceed_unseen();
  if (call_ != nullptr) return run_kernel(call);
  if (stopping_) unwind();
  if (!only_makes_views(call)) return run_outermost(call);
  if (call.op.schema().name() == "aten::detach") fingerprints_.add_detached(call.arguments()[0].toTensor());
  call.proceed_unseen();
}

void Watcher::run_outermost(const OperatorCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  Call current{.op = &call.op};
  call_ = &current;
  const auto leave = c10::make_scope_exit([this] { call_ = nullptr; });
  current.fingerprint = mix(fingerprint_of_bytes(schema.name()), fingerprint_of_bytes(schema.overload_name()));
  current.fills_after_saving = !schema.name().starts_with("aten::");
  read_arguments(call);
  if (call.op.hasTag(at::Tag::nondeterministic_seeded)) read_generator(call);

  run_kernel(call);

  for (const at::Tensor& tensor : current.written) fingerprints_.add_write(tensor, current.fingerprint);
  const bool blank = name_contains(schema, "empty");
  uint64_t index = 0;
  for (const c10::IValue& result : call.results()) {
    for_each_leaf(result, [&](const c10::IValue& leaf) {
      if (!is_defined_tensor(leaf)) return;
      fingerprints_.add_result(leaf.toTensor(), mix(current.fingerprint, index++), blank);
      tail_elements_ += leaf.toTensor().sym_numel().maybe_as_int().value_or(0);
    });
  }
}

// Composite operators are entered for the writes inside them, such as those of `instance_norm`.
void Watcher::run_kernel(const OperatorCall& call) {
  check_repeatable(call);
  announce_writes(call);
  if (is_composite_call(call)) {
    call.proceed();
  } else {
    call.proceed_unseen();
  }
}

void Watcher::read_arguments(const OperatorCall& call) {
  const auto arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    call_->fingerprint = mix(call_->fingerprint, i);
    for_each_leaf(arguments[i], [&](const c10::IValue& leaf) {
      if (!is_defined_tensor(leaf)) {
        call_->fingerprint = mix(call_->fingerprint, fingerprint_of_scalar(leaf));
        return;
      }
      const at::Tensor& tensor = leaf.toTensor();
      auto use = use_of_argument(call.op.schema(), i);
      if (use == Fingerprints::Use::kReads) {
        before_read(tensor);
        // After the gradient, a backward kernel may be handed an uninitialised stand-in for what was dropped.
        if (i > 0 && call.op.schema().name().ends_with("_backward")) use = Fingerprints::Use::kMayRead;
      }
      call_->fingerprint = mix(call_->fingerprint, fingerprints_.of(tensor, use));
      call_->gradient_mask = mix(call_->gradient_mask, tensor.requires_grad() ? 1 : 0);
    });
  }
}

void Watcher::read_generator(const OperatorCall& call) {
  const at::Generator generator = generator_of_call(call.arguments());
  before_draw(generator);
  const OwnOperatorsGuard unseen;
  const at::Tensor state = snapshot_of(generator).get_state();
  const std::string_view bytes(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  call_->fingerprint = mix(call_->fingerprint, fingerprint_of_bytes(bytes));
  call_->fills_after_saving = true;  // as RReLU does with its noise
}

void Watcher::announce_writes(const OperatorCall& call) {
  const auto arguments = call.arguments();
  if (call.announces_assignment()) return before_new_data(arguments[0].toTensor());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!writes_argument(call, i)) continue;
    for_each_leaf(arguments[i], [&](const c10::IValue& leaf) {
      // What the outermost operator wasn't given is one of its temporaries.
      if (!is_defined_tensor(leaf) || !fingerprints_.knows(leaf.toTensor())) return;
      before_new_data(leaf.toTensor());
      before_write(leaf.toTensor());
      call_->written.push_back(leaf.toTensor());
      call_->fills_after_saving = true;
      tail_writes_ = true;
    });
  }
}

std::shared_ptr<SavedTensor> Watcher::pack(const at::Tensor& tensor) {
  Fingerprint key = 0;
  if (call_ != nullptr) {
    // What an operator saves follows from its arguments and from which of them need a gradient.
    key = mix(mix(call_->fingerprint, call_->gradient_mask), mix(fingerprint_of_shape(tensor), call_->saves++));
  } else {
    key = custom_saves_ = mix(custom_saves_, fingerprints_.of(tensor, Fingerprints::Use::kMayRead));
  }
  tail_elements_ = 0;
  tail_writes_ = false;
  return save(tensor, mix(key, occurrences_[key]++));
}

void Watcher::stop() {
  stopping_ = true;
  if (call_ != nullptr && !call_->fills_after_saving) unwind();
}

void Watcher::unwind() {
  // An exception in a backward that the function runs itself would leave tasks in the engine's queue.
  if (torch::autograd::get_current_graph_task_id() != graph_task_) return;
  stopping_ = false;  // what cleans up on the way out may call operators
  stopped_ = true;
  throw std::runtime_error("slimgrad.checkpoint: the second run has all that backward needs, and stops here");
}

bool Watcher::has_skippable_tail() const {
  return tail_elements_ >= kLeastSkippedElements && !tail_writes_;
}

std::string Watcher::saver() const {
  return call_ != nullptr ? call_->op->schema().name() : "a custom function or an inner checkpoint";
}

}  // namespace slimgrad::detail

bool slimgrad::is_recomputing() {
  return detail::recomputing_depth > 0;
}
