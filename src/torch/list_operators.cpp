#include "torch/list_operators.h"

#include <torch/library.h>

#include <atomic>

#include "torch/operand_watch.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

std::atomic<int> lists_in_parts = 0;

bool is_fused_step(const std::string& name) {
  return name == "aten::_fused_sgd_" || name == "aten::_fused_adam_" || name == "aten::_fused_adamw_" ||
         name == "aten::_fused_adagrad_";
}

// Lists of different lengths are left to the kernel, which has an error for them.
bool runs_in_parts(c10::ArrayRef<c10::IValue> arguments) {
  const size_t positions = !arguments.empty() && arguments[0].isList() ? arguments[0].toListRef().size() : 0;
  bool has_large = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) { has_large = has_large || is_large(tensor); });
  return positions > 1 && has_large && std::ranges::all_of(arguments, [&](const c10::IValue& argument) {
           return !argument.isList() || argument.toListRef().empty() || argument.toListRef().size() == positions;
         });
}

void run_in_parts(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  c10::List<at::Tensor> results;
  for (size_t position = 0; position < arguments[0].toListRef().size(); ++position) {
    torch::jit::Stack part = arguments;
    for (size_t i = 0; i < part.size(); ++i) {
      if (schema.arguments()[i].name() == "scalars" && part[i].isTensor()) {
        part[i] = arguments[i].toTensor().narrow(0, static_cast<int64_t>(position), 1);
      } else if (part[i].isList() && !part[i].toListRef().empty()) {
        c10::impl::GenericList one(arguments[i].toList().elementType());
        one.push_back(arguments[i].toListRef()[position]);
        part[i] = one;
      }
    }
    op.callBoxed(part);
    if (!part.empty()) results.push_back(part[0].toListRef()[0].toTensor());
  }
  if (!schema.returns().empty()) stack.emplace_back(std::move(results));
}

void split_or_pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (lists_in_parts > 0 && runs_in_parts(torch::jit::last(stack, op.schema().arguments().size()))) {
    const KernelGuard below_autograd;
    return run_in_parts(op, *stack);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                     stack);
}

// Not on loading, so that a program that never pages doesn't pay for boxing these calls.
bool register_splitting_kernels() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !treats_each_tensor_alone(op->schema()) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) {
      continue;
    }
    library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&split_or_pass_on>());
  }
  return true;
}

class FusedStepSplitter final : public Interceptor {
 public:
  void intercept(const OperatorCall& call) override {
    if (!is_fused_step(call.op.schema().name()) || !runs_in_parts(call.arguments())) return call.proceed();
    const c10::impl::ExcludeDispatchKeyGuard unseen(kInterceptKey);
    run_in_parts(call.op, call.stack);
  }
};

}  // namespace

bool treats_each_tensor_alone(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name.starts_with("aten::_foreach_") || name == "aten::_amp_foreach_non_finite_check_and_unscale_" ||
         is_fused_step(name);
}

bool will_run_in_parts(const c10::OperatorName& name, c10::ArrayRef<c10::IValue> arguments) {
  return (is_fused_step(name.name) ? is_intercepting() : lists_in_parts > 0) && runs_in_parts(arguments);
}

ListsInParts::ListsInParts() {
  [[maybe_unused]] static const bool registered = register_splitting_kernels();
  ++lists_in_parts;
}

ListsInParts::~ListsInParts() {
  --lists_in_parts;
}

FusedStepsInParts::FusedStepsInParts() : guard_(std::make_shared<FusedStepSplitter>()) {}

}  // namespace slimgrad::detail
