#include "scope/record_operator.h"

#include "replay/generators.h"
#include "scope/call_monitor.h"
#include "scope/packed_tensor.h"
#include "scope/tuned_kernels.h"
#include "torch/interpreter.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

bool needs_gradient(Arguments arguments) {
  bool found = false;
  for_each_tensor(arguments, [&](const at::Tensor& input) { found = found || input.requires_grad(); });
  return found && c10::GradMode::is_enabled();
}

void run_builtin(const Step& step, const OperatorCall& call, Call& pending) {
  const OpRule& rule = pending.rule;
  std::optional<TrustedAccessGuard> trusted;
  if (rule.declared_writes.empty() || rule.is_in_place) trusted.emplace(step.as_listener());
  std::optional<PrivateDraw> draw;
  if (rule.generator && step.has_goal() && !needs_gradient(pending.arguments)) {
    draw.emplace(generator_of_call(pending.arguments),
                 torch::jit::peek(call.stack, *rule.generator, pending.arguments.size()));
    pending.arguments[*rule.generator] = draw->start();
    pending.has_private_generator = true;
  }
  call.proceed_unseen();
}

// An extension's operator has no known cost and is replayed only under a budget, so without one it isn't monitored.
bool is_worth_monitoring(const Step& step, const OpRule& rule) {
  if (rule.is_builtin || rule.has_effects || !rule.declared_writes.empty() || !step.has_goal()) return false;
  const Interpreter* const python = Interpreter::installed();
  return python == nullptr || !python->has_effect(rule.name);
}

OpaqueCall run_extension(const std::shared_ptr<Step>& step, const OperatorCall& call, const OpRule& rule) {
  MonitoredCall monitored(step, rule, call.arguments(), CallMonitor::Kind::kExtension);
  call.proceed();
  OpaqueCall opaque = monitored->finish();
  if (monitored->is_pure() && monitored->written_inputs().empty()) {
    // By name, since its library may be unloaded before backward.
    opaque.rerun = [name = call.op.operator_name()](torch::jit::Stack& stack) {
      c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str()).callBoxed(stack);
    };
  }
  return opaque;
}

void record_once(const std::shared_ptr<Step>& step, const OperatorCall& call, const OpRule& rule) {
  const std::string_view reason = CallMonitor::before_recording(rule, call.arguments());
  Step::CallSite site;
  Call pending = step->prepare(rule, &call.op, call.arguments(), site);
  pending.not_replayable_reason = reason;
  SaveCollector collector;
  std::optional<OpaqueCall> opaque;
  std::optional<TunedCall> tuned;
  try {
    if (rule.work == Work::kConvolution && !step->device().is_cpu() && step->has_goal() && !is_in_backward()) {
      tuned.emplace(call.op, call.arguments(), step->device(), step->as_listener());
    }
    const DefaultHookGuard hooked(&collector);
    if (rule.is_builtin) {
      run_builtin(*step, call, pending);
    } else if (is_worth_monitoring(*step, rule)) {
      pending.opaque = &opaque.emplace(run_extension(step, call, rule));
    } else {
      call.proceed_unseen();
    }
    if (tuned && reason.empty())
      pending.not_replayable_reason = tuned->not_replayable_reason(call.results()[0].toTensor());
  } catch (...) {
    std::ranges::for_each(collector.saved, &PackedTensor::abandon);
    step->abandon(pending);
    throw;
  }
  pending.saved_elsewhere = collector.saved_elsewhere;
  step->commit(pending, site, call.results(), collector.saved);
}

}  // namespace

void record_operator(const std::shared_ptr<Step>& step, const OperatorCall& call, const OpRule& rule) {
  const Arguments arguments = call.arguments();
  const bool may_try_again =
      !step->device().is_cpu() && rule.is_builtin && !rule.draws_in(arguments) && rule.written_by(arguments).empty();
  if (!may_try_again) return record_once(step, call, rule);
  for (const torch::jit::Stack before = call.stack;;) {
    try {
      return record_once(step, call, rule);
    } catch (const c10::OutOfMemoryError&) {
      call.stack = before;
      if (!step->back_off()) throw;
    }
  }
}

}  // namespace slimgrad::detail
