#include "scope/label.h"

#include <slimgrad/scope.h>

namespace slimgrad {
namespace {

thread_local detail::Place labelled_place;
detail::Place (*place_finder)() = nullptr;

}  // namespace

Label::Label(const std::string& name) : outer_(labelled_place) {
  labelled_place = std::make_shared<const std::string>(outer_ ? *outer_ + "." + name : name);
}

Label::~Label() {
  labelled_place = std::move(outer_);
}

namespace detail {

Place current_place() {
  return labelled_place || place_finder == nullptr ? labelled_place : place_finder();
}

void set_place_finder(Place (*finder)()) {
  place_finder = finder;
}

std::string name_in_place(std::string_view name, const Place& place) {
  return std::string(name) + (place && !place->empty() ? " in " + *place : "");
}

}  // namespace detail
}  // namespace slimgrad
