// Where in the model an operator runs.
#pragma once

#include <memory>
#include <string>

namespace slimgrad::detail {

using ModulePath = std::shared_ptr<const std::string>;

/// The innermost Label of this thread, or else what the finder says. Null if there is neither.
ModulePath current_module_path();

/// Whether this thread has a Label, which makes `current_module_path` quick.
bool has_label();

/// Python's modules have names without any Label: the bindings know how to find them.
void set_module_finder(ModulePath (*finder)());

/// "convolution in layer1.0.conv3"
std::string name_in_module(std::string_view name, const ModulePath& path);

}  // namespace slimgrad::detail
