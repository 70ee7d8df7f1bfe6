#include "torch/interpreter.h"

namespace slimgrad::detail {

const Interpreter*& Interpreter::installed() {
  static const Interpreter* interpreter = nullptr;
  return interpreter;
}

}  // namespace slimgrad::detail
