#include "ops/substitutes.h"

#include <unordered_map>

#include "ops/operations.h"
#include "ops/operator.h"

namespace slimgrad::detail {
namespace {

using SubstituteTable = std::unordered_map<c10::OperatorHandle, Substitute>;

template <auto kSubstitute, auto... kOptions>
bool with_options(torch::jit::Stack& stack) {
  return kSubstitute(stack, kOptions...);
}

SubstituteTable scope_substitutes() {
  return {
      {operator_named("aten::dropout"), with_options<substitute_dropout, /*in_place=*/false>},
      {operator_named("aten::dropout_"), with_options<substitute_dropout, /*in_place=*/true>},
      {operator_named("aten::native_dropout"), substitute_native_dropout},
      {operator_named("aten::max_pool1d"), with_options<substitute_max_pool, 1, /*with_indices=*/false>},
      {operator_named("aten::max_pool2d"), with_options<substitute_max_pool, 2, /*with_indices=*/false>},
      {operator_named("aten::max_pool3d"), with_options<substitute_max_pool, 3, /*with_indices=*/false>},
      {operator_named("aten::cross_entropy_loss"), substitute_large_cross_entropy},
  };
}

SubstituteTable explicit_substitutes() {
  SubstituteTable table = {
      {operator_named("aten::convolution"), substitute_convolution},
      {operator_named("aten::batch_norm"), substitute_batch_norm},
      {operator_named("aten::relu"), with_options<substitute_relu, /*in_place=*/false>},
      {operator_named("aten::relu_"), with_options<substitute_relu, /*in_place=*/true>},
      {operator_named("aten::max_pool2d_with_indices"), with_options<substitute_max_pool, 2, /*with_indices=*/true>},
      {operator_named("aten::max_pool3d_with_indices"), with_options<substitute_max_pool, 3, /*with_indices=*/true>},
      {operator_named("aten::cross_entropy_loss"), substitute_cross_entropy},
  };
  table.merge(scope_substitutes());  // the entries above win
  return table;
}

template <auto kMakeTable>
Substitute find_substitute(const c10::OperatorHandle& op) {
  static const auto& table = *new SubstituteTable(kMakeTable());  // never destroyed: threads may outlive statics
  const auto found = table.find(op);
  return found == table.end() ? nullptr : found->second;
}

class Substituter final : public Interceptor {
 public:
  static Substituter& instance() {
    static Substituter substituter;
    return substituter;
  }

  void intercept(const OperatorCall& call) override {
    // A call that autocast has yet to see comes back with its arguments cast.
    const bool is_cast = !call.keys.has_any(c10::autocast_dispatch_keyset);
    const Substitute substitute = is_cast ? find_substitute<explicit_substitutes>(call.op) : nullptr;
    if (substitute == nullptr || !substitute(call.stack)) call.proceed();
  }
};

}  // namespace

Substitute substitute_for(const c10::OperatorHandle& op) {
  return find_substitute<scope_substitutes>(op);
}

SubstitutionGuard::SubstitutionGuard() : guard_(Substituter::instance()) {}

}  // namespace slimgrad::detail
