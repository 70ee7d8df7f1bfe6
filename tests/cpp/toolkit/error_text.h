#pragma once

#include <c10/util/Exception.h>
#include <gtest/gtest.h>

#include <string_view>

namespace slimgrad {

template <typename Function>
testing::AssertionResult error_mentions(Function f, std::string_view text) {
  try {
    f();
  } catch (const c10::Error& error) {
    if (error.msg().find(text) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the error was: " << error.msg();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace slimgrad
