#include "ops/substitutes.h"

namespace slimgrad::detail {

Substitute substitute_for(const c10::OperatorHandle& /*op*/) {
  return nullptr;
}

}  // namespace slimgrad::detail
