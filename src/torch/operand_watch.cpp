#include "torch/operand_watch.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <array>
#include <mutex>
#include <unordered_map>

#include "torch/graph.h"
#include "torch/list_operators.h"
#include "torch/observed_call.h"
#include "torch/placement.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

std::atomic<OperandListener*> operand_listener = nullptr;
thread_local int running_kernels = 0;

/// What an operator does with its tensors.
struct OperatorKind {
  c10::OperatorName name{"", ""};
  bool touches = false;
  bool is_list = false;
  bool declares_writes = false;
  bool goes_on = false;
  std::optional<OperandListener::Result> result;
  std::vector<bool> writes;  // by argument
};

OperatorKind find_kind(const c10::OperatorHandle& op) {
  using enum OperandListener::Result;
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  OperatorKind kind{.name = op.operator_name(),
                    .is_list = treats_each_tensor_alone(schema),
                    .declares_writes = name.starts_with("aten::") && name.find("batch_norm") == std::string::npos,
                    .goes_on = name.starts_with("c10d::")};
  for (const c10::Argument& argument : schema.arguments()) {
    kind.writes.push_back(kind.goes_on || (argument.alias_info() != nullptr && argument.alias_info()->isWrite()));
  }
  const c10::AliasInfo* const alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool is_view = (alias != nullptr && !alias->isWrite()) || name == "aten::_unsafe_view";
  const bool only_calls_others = name.starts_with("aten::") &&
                                 op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                                 !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  const bool reads_only_sizes = name.ends_with("_like") || name.starts_with("aten::new_") || name == "aten::set_" ||
                                name == "aten::detach_" || name == "aten::is_set_to" || name == "aten::is_same_size";
  kind.touches = !is_view && !only_calls_others && !reads_only_sizes;
  if (name == "aten::empty" || name == "aten::empty_strided") {
    kind.result = alias == nullptr ? kEmpty : kMade;
  } else if (is_view) {
    kind.result = kViewed;
  } else if (!only_calls_others && (alias == nullptr || name == "aten::set_")) {
    kind.result = kMade;
  }
  return kind;
}

const OperatorKind& kind_of_call(const at::RecordFunction& function) {
  thread_local std::unordered_map<c10::OperatorName, OperatorKind> kinds;
  static const OperatorKind kNoOperator;
  const auto name = function.operator_name();
  if (!name) return kNoOperator;
  if (const auto found = kinds.find(*name); found != kinds.end()) return found->second;
  const auto op = c10::Dispatcher::singleton().findSchema(*name);
  return op ? kinds.emplace(*name, find_kind(*op)).first->second : kNoOperator;
}

struct WatchedOperator final : at::ObserverContext {
  explicit WatchedOperator(const OperatorKind& kind) : kind(kind) {}

  const OperatorKind& kind;
  bool is_kernel = false;
  std::unique_ptr<OperandListener::Use> use;
};

std::unique_ptr<at::ObserverContext> before_watched_operator(const at::RecordFunction& function) {
  auto watched = std::make_unique<WatchedOperator>(kind_of_call(function));
  const OperatorKind& kind = watched->kind;
  const auto arguments = arguments_of(function);
  if (!kind.touches || arguments.size() != kind.writes.size() ||
      (kind.is_list && will_run_in_parts(kind.name, arguments))) {
    return watched;
  }
  std::vector<Operand> operands;
  std::optional<c10::Device> accelerator = requested_accelerator(arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (is_large(tensor)) operands.push_back({tensor, kind.writes[i]});
      if (!tensor.is_cpu() && is_plain(tensor)) accelerator = tensor.device();
    });
  }
  if (!operands.empty() || accelerator) {
    watched->use = operand_listener.load()->before_kernel(
        {kind.name, arguments, operands, accelerator, kind.declares_writes, kind.goes_on});
  }
  watched->is_kernel = true;
  ++running_kernels;
  return watched;
}

void after_watched_operator(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  auto& watched = static_cast<WatchedOperator&>(*context);
  if (watched.is_kernel) --running_kernels;
  watched.use = nullptr;
  if (!watched.kind.result) return;
  auto kind = *watched.kind.result;
  if (kind == OperandListener::Result::kEmpty && at::globalContext().deterministicAlgorithms()) {
    kind = OperandListener::Result::kMade;  // it may have been filled with NaN
  }
  for_each_tensor(function.outputs(), [&](const at::Tensor& result) {
    if (is_large(result)) operand_listener.load()->after_operator(result, kind, running_kernels > 0);
  });
}

void after_watched_node(const at::RecordFunction& /*function*/, at::ObserverContext* /*context*/) {
  const GraphNode* const node = running_node();
  const at::Tensor leaf = node != nullptr ? leaf_of(*node) : at::Tensor();
  if (leaf.defined() && leaf.grad().defined()) operand_listener.load()->after_gradient(leaf);
}

// A node's inputs are never asked for: with a second reference, autograd would copy each gradient.
at::RecordFunctionCallback callback_for(OperandWatch::Events events) {
  if (events == OperandWatch::Events::kGradients) {
    return at::RecordFunctionCallback(nullptr, after_watched_node).scopes({at::RecordScope::BACKWARD_FUNCTION});
  }
  return at::RecordFunctionCallback(before_watched_operator, after_watched_operator)
      .needsInputs(true)
      .needsOutputs(true)
      .scopes({at::RecordScope::FUNCTION});
}

struct WatchedEvents {
  std::mutex mutex;
  int watches = 0;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};

WatchedEvents& state_of(OperandWatch::Events events) {
  static auto* const states = new std::array<WatchedEvents, 2>;  // never destroyed: scopes may outlive static objects
  return (*states)[static_cast<size_t>(events)];
}

}  // namespace

bool is_large(const at::Tensor& tensor) {
  return tensor.defined() && is_plain(tensor) && bytes_of(tensor.storage()) >= kLeastWatchedBytes;
}

OperandWatch::OperandWatch(OperandListener& listener, Events events) : events_(events) {
  operand_listener = &listener;
  WatchedEvents& state = state_of(events);
  const std::scoped_lock lock(state.mutex);
  if (state.watches++ == 0) state.callback = at::addGlobalCallback(callback_for(events));
}

OperandWatch::~OperandWatch() {
  WatchedEvents& state = state_of(events_);
  const std::scoped_lock lock(state.mutex);
  if (--state.watches == 0) at::removeCallback(state.callback);
}

}  // namespace slimgrad::detail
