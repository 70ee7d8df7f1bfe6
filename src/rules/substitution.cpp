#include "rules/substitution.h"

#include "rules/op_rule.h"

namespace slimgrad::detail {
namespace {

class Substituter final : public Interceptor {
 public:
  static Substituter& instance() {
    static Substituter substituter;
    return substituter;
  }

  void intercept(const OperatorCall& call) override {
    const OpRule& rule = rule_of(call.op);
    if (rule.explicit_substitute == nullptr || call.awaits_autocast()) return call.proceed();
    const auto arguments = call.arguments().vec();
    if (!rule.explicit_substitute(call.stack)) return call.proceed();
    // Pooling's input is documented as free to change, since its backward reads nothing of it.
    if (rule.substitute_overwrites_input) rule.check_as_original(arguments, call.results()[0].toTensor());
  }
};

}  // namespace

SubstitutionGuard::SubstitutionGuard() : guard_(Substituter::instance()) {}

}  // namespace slimgrad::detail
