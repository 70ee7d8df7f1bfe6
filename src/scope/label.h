// Where in the model an operator runs.
#pragma once

#include <memory>
#include <string>

namespace slimgrad::detail {

using Place = std::shared_ptr<const std::string>;

/// The innermost Label of this thread, or else what the finder says. Null if there is neither.
Place current_place();

/// Python's modules have names without any Label: the bindings know how to find them.
void set_place_finder(Place (*finder)());

/// "convolution in layer1.0.conv3"
std::string name_in_place(std::string_view name, const Place& place);

}  // namespace slimgrad::detail
