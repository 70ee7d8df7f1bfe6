#include "rules/op_rule.h"

#include <c10/util/StringUtil.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "ops/backends.h"
#include "rules/tables.h"

namespace slimgrad::detail {
namespace {

const std::map<std::string, const OpFacts*>& facts_by_name() {
  static const auto* const table = [] {
    auto* result = new std::map<std::string, const OpFacts*>;
    for (const auto rows : {pointwise_rows(), factory_rows(), norm_rows(), product_rows(), convolution_rows(),
                            indexing_rows(), random_rows(), loss_rows(), cuda_rows()}) {
      for (const OpRow& row : rows) {
        for (const std::string_view name : c10::split(row.names, ' ')) {
          const bool is_new =
              result->emplace(c10::str(name.find("::") == name.npos ? "aten::" : "", name), &row.facts).second;
          TORCH_INTERNAL_ASSERT(is_new, "slimgrad: ", name, " has two rows");
        }
      }
    }
    return result;
  }();
  return *table;
}

std::optional<size_t> argument_index(const c10::FunctionSchema& schema, std::string_view name) {
  const auto index = schema.argumentIndexWithName(name);
  return index ? std::optional<size_t>(*index) : std::nullopt;
}

bool mentions(const c10::FunctionSchema& schema, std::string_view word) {
  return schema.name().find(word) != std::string::npos;
}

// A backend's own operators, such as `cudnn_convolution`, are too many to list, and their names say what they are.
OpFacts facts_of(const c10::FunctionSchema& schema) {
  if (const auto found = facts_by_name().find(schema.name()); found != facts_by_name().end()) return *found->second;
  OpFacts facts;
  if (schema.name().ends_with("mm")) facts.result_size = ResultSize::kProduct;
  if (mentions(schema, "conv") && !mentions(schema, "backward")) facts.result_size = ResultSize::kConvolved;
  return facts;
}

void find_writes(const c10::FunctionSchema& schema, OpRule& rule) {
  const bool is_norm = (mentions(schema, "batch_norm") || mentions(schema, "instance_norm")) &&
                       !mentions(schema, "backward") && !mentions(schema, "no_training") &&
                       !mentions(schema, "no_update") && !mentions(schema, "functional");
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const bool is_declared = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    if (is_declared) rule.declared_writes.push_back(i);
    if (is_declared || (is_norm && argument.name().starts_with("running_"))) rule.writes_in_training.push_back(i);
  }
  if (is_norm)
    rule.training_flag = argument_index(schema, mentions(schema, "instance") ? "use_input_stats" : "training");
  // Our batch norm runs only in eval mode, so it doesn't write its running statistics.
  if (schema.name().starts_with("slimgrad::")) rule.writes_in_training = rule.declared_writes;
  rule.is_in_place = rule.is_builtin && rule.writes_in_training == std::vector<size_t>{0} &&
                     schema.returns().size() == 1 && *schema.returns()[0].type() == *c10::TensorType::get();
}

ArgumentUse use_of_argument(const c10::FunctionSchema& schema, size_t index) {
  const c10::Argument& argument = schema.arguments()[index];
  const std::string& name = schema.name();
  if (argument.is_out()) return ArgumentUse::kShapeOnly;
  if (!name.starts_with("aten::")) return ArgumentUse::kMayRead;  // collectives fill their arguments without saying so
  if (index == 0 && (name.ends_with("_like") || name.starts_with("aten::new_"))) return ArgumentUse::kShapeOnly;
  // After the gradient, a backward kernel may be handed an uninitialised stand-in for a tensor that was dropped.
  const bool may_get_stand_in = index > 0 && name.ends_with("_backward");
  const bool only_asks = schema.returns().empty() || schema.returns()[0].type()->kind() == c10::TypeKind::BoolType;
  return argument.alias_info() != nullptr || only_asks || may_get_stand_in ? ArgumentUse::kMayRead
                                                                           : ArgumentUse::kReads;
}

bool has_effects(const c10::FunctionSchema& schema) {
  const std::string_view space = std::string_view(schema.name()).substr(0, schema.name().find("::"));
  const auto is_object = [](const c10::Argument& argument) {
    return argument.type()->kind() == c10::TypeKind::ClassType || argument.name() == "group_name";
  };
  return space.find("c10d") != space.npos || space == "symm_mem" || space == "fsdp" || space == "_dtensor" ||
         schema.name() == "aten::_print" || std::ranges::any_of(schema.arguments(), is_object);
}

OpRule make_rule(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  OpRule rule{facts_of(schema)};
  rule.name = name.starts_with("aten::") ? name.substr(std::strlen("aten::")) : name;
  rule.is_aten = name.starts_with("aten::");
  rule.is_builtin = rule.is_aten || name.starts_with("slimgrad::");
  find_writes(schema, rule);
  const bool returns_alias = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
  rule.is_view = rule.is_undeclared_view || (rule.is_builtin && rule.declared_writes.empty() && returns_alias);
  rule.detaches = name == "aten::detach";
  rule.may_be_tuned = mentions(schema, "convolution");
  rule.is_profiler_marker = name.starts_with("profiler::");
  rule.has_effects = !rule.is_profiler_marker && has_effects(schema);
  if (rule.has_out_form) {
    rule.out_form = c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, name.size() - 1).c_str(), "out");
  }
  rule.generator = argument_index(schema, "generator");
  rule.dropout_probability = argument_index(schema, "dropout_p");
  if (!rule.dropout_probability && op.hasTag(at::Tag::nondeterministic_seeded)) {
    rule.dropout_probability = argument_index(schema, "dropout");
  }
  rule.draws = op.hasTag(at::Tag::nondeterministic_seeded) || rule.generator || rule.has_own_random_state;
  rule.waits_for_device = op.hasTag(at::Tag::dynamic_output_shape) && rule.work == Work::kUnknown;
  for (size_t i = 0; i < schema.arguments().size(); ++i) rule.uses.push_back(use_of_argument(schema, i));
  if (op.hasTag(at::Tag::inplace_view) || mentions(schema, "resize") || name == "aten::set_") {
    rule.is_in_place = false;  // it changes sizes or the storage, not elements
    rule.changes_only_shape = !mentions(schema, "resize") && name != "aten::set_";
  }

  if (op.hasTag(at::Tag::pointwise) && rule.work == Work::kUnknown) {
    rule.repeats_on = Devices::kAll;
    rule.work = Work::kTranscendental;
  }
  rule.tiles = rule.is_aten && op.hasTag(at::Tag::pointwise) && !rule.draws ? Tiles::kPointwise : tiles_of(name);
  const bool gives_one_tensor = schema.returns().size() == 1 && *schema.returns()[0].type() == *c10::TensorType::get();
  if (rule.tiles == Tiles::kPointwise && !gives_one_tensor) rule.tiles = Tiles::kNever;  // `equal` has that tag
  if (!rule.declared_writes.empty() && !rule.is_in_place) rule.tiles = Tiles::kNever;
  if (!rule.is_builtin) rule.repeats_on = Devices::kAll;  // each call is checked: see Note [Code that we can't see]
  if (op.hasTag(at::Tag::nondeterministic_bitwise) && rule.work == Work::kUnknown) rule.repeats_on = Devices::kNone;
  if (!schema.overload_name().empty()) {  // these are written for the arguments of the main overload
    rule.need = nullptr;
    rule.substitute = rule.explicit_substitute = nullptr;
  }
  if (rule.explicit_substitute == nullptr) rule.explicit_substitute = rule.substitute;
  return rule;
}

}  // namespace

c10::ArrayRef<size_t> OpRule::written_by(Arguments arguments) const {
  return training_flag && !arguments[*training_flag].toBool() ? declared_writes : writes_in_training;
}

bool OpRule::draws_in(Arguments arguments) const {
  if (!dropout_probability || !arguments[*dropout_probability].isDouble()) return draws;
  return arguments[*dropout_probability].toDouble() != 0;
}

std::string_view OpRule::not_replayable_reason(Arguments arguments, c10::Device device) const {
  if (has_effects) return "its operator communicates, or has another effect";
  if (!declared_writes.empty() && !is_in_place) return "its operator writes to its arguments";
  if (repeats_on == Devices::kNone) return "its operator does not repeat bit for bit";
  if (!device.is_cpu() && (repeats_on == Devices::kCpu || waits_for_device)) {
    return "its operator is not known to repeat bit for bit on an accelerator";
  }
  return why_not_repeatable != nullptr ? why_not_repeatable(arguments, device) : std::string_view();
}

Need OpRule::need_of(Arguments arguments, const at::Tensor& saved) const {
  if (need == nullptr || saved.layout() != at::kStrided || !saved.is_floating_point()) return Need::kValues;
  return has_usual_kernels(saved.device()) ? need(arguments, saved) : Need::kValues;
}

const OpRule& rule_of(const c10::OperatorHandle& op) {
  thread_local ska::flat_hash_map<const c10::OperatorName*, const OpRule*> builtin_rules;
  if (const auto found = builtin_rules.find(&op.operator_name()); found != builtin_rules.end()) return *found->second;

  // An extension's operator can be defined anew, with another schema, and its handle can be reused.
  static std::mutex mutex;
  static auto* const rules = new std::multimap<std::string, std::pair<c10::FunctionSchema, OpRule>>;
  const std::scoped_lock lock(mutex);
  const auto [first, last] = rules->equal_range(op.operator_name().name);
  auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second.first == op.schema(); });
  if (found == last) found = rules->emplace(op.operator_name().name, std::pair(op.schema(), make_rule(op)));
  const OpRule& rule = found->second.second;
  if (rule.is_builtin) builtin_rules.emplace(&op.operator_name(), &rule);
  return rule;
}

const OpRule& rule_of_function(const std::string& name) {
  static std::mutex mutex;
  static auto* const rules = new std::map<std::string, OpRule>;
  const std::scoped_lock lock(mutex);
  return rules->try_emplace(name, OpRule{{Devices::kAll}, name}).first->second;
}

std::map<std::string, Devices> listed_operators() {
  std::map<std::string, Devices> listed;
  for (const auto& [name, facts] : facts_by_name()) {
    listed.emplace(name, facts->work == Work::kUnknown ? Devices::kNone : facts->repeats_on);
  }
  return listed;
}

bool is_that_tensor(const c10::IValue& argument, const at::Tensor& saved) {
  return argument.isTensor() && argument.toTensor().is_same(saved);
}

bool is_differentiated(const c10::IValue& argument) {
  if (!argument.isTensor() || !argument.toTensor().defined()) return false;
  return argument.toTensor().requires_grad() || argument.toTensor()._fw_grad(0).defined();
}

Need shape_of_input(Arguments arguments, const at::Tensor& saved) {
  const auto is_saved = [&](const c10::IValue& argument) { return is_that_tensor(argument, saved); };
  const bool only_input = is_saved(arguments[0]) && std::none_of(arguments.begin() + 1, arguments.end(), is_saved);
  return only_input ? Need::kShape : Need::kValues;
}

}  // namespace slimgrad::detail
