#include "tape/operator_info.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace slimgrad::detail {
namespace {

std::optional<size_t> argument_index(const c10::FunctionSchema& schema, std::string_view name) {
  const auto index = schema.argumentIndexWithName(name);
  return index ? std::optional<size_t>(*index) : std::nullopt;
}

OperatorInfo describe_operator(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  OperatorInfo info;
  info.name = name.starts_with("aten::") ? name.substr(std::strlen("aten::")) : name;
  info.builtin = name.starts_with("aten::") || name.starts_with("slimgrad::");
  if (!info.builtin) return info;  // it can be defined anew, and its writes are watched anyway

  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite()) info.written.push_back(i);
  }
  info.view = info.written.empty() && !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
  info.view = info.view || info.name == "_unsafe_view" || info.name.starts_with("unsafe_split");
  info.in_place = info.written == std::vector<size_t>{0};
  if (info.written.empty() || info.in_place) info.work = replayable_work(name);
  info.generator = argument_index(schema, "generator");
  info.dropout_probability = argument_index(schema, "dropout_p");
  info.substitute = substitute_for(op);
  if (name.starts_with("slimgrad::apply_mask")) info.compacts = Compacts::kMask;
  if (name == "slimgrad::max_pool") info.compacts = Compacts::kIndices;
  info.borrows_input = name == "slimgrad::cross_entropy";

  info.in_place = info.in_place && info.work;
  if (info.in_place) info.written.clear();
  info.fills = info.in_place &&
               (info.work == Work::kRandom || info.name == "fill_" || info.name == "zero_" || info.name == "copy_");
  if (info.name == "native_batch_norm" && info.work) {
    info.written = {*argument_index(schema, "running_mean"), *argument_index(schema, "running_var")};
    info.written_if = argument_index(schema, "training");
  }
  return info;
}

}  // namespace

c10::ArrayRef<size_t> OperatorInfo::written_by(c10::ArrayRef<c10::IValue> arguments) const {
  return written_if && !arguments[*written_if].toBool() ? c10::ArrayRef<size_t>() : written;
}

const OperatorInfo& info_of(const c10::OperatorHandle& op) {
  thread_local ska::flat_hash_map<const c10::OperatorName*, const OperatorInfo*> seen;
  if (const auto found = seen.find(&op.operator_name()); found != seen.end()) return *found->second;

  static std::mutex mutex;
  static auto* const by_name = new std::map<std::string, OperatorInfo>;
  const std::string name = c10::toString(op.operator_name());
  const std::scoped_lock lock(mutex);
  auto found = by_name->find(name);
  if (found == by_name->end()) found = by_name->emplace(name, describe_operator(op)).first;
  if (found->second.builtin) seen.emplace(&op.operator_name(), &found->second);  // other handles can be reused
  return found->second;
}

bool decomposes(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  // Autocast casts the arguments and calls the operator again.
  if (keys.has_any(c10::autocast_dispatch_keyset)) return true;
  const auto backend = c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys.highestBackendKey());
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(backend) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

bool ends_sharded_block(const OperatorInfo& info, c10::ArrayRef<c10::IValue> arguments) {
  if (info.builtin || !info.name.starts_with("profiler::_record_function_enter")) return false;
  const std::string& note = arguments[0].toStringRef();
  return note.starts_with("FSDP::post_forward") || note == "FullyShardedDataParallel._post_forward";
}

}  // namespace slimgrad::detail
