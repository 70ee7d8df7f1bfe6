#include "scope/module_path.h"

#include <slimgrad/scope.h>

namespace slimgrad {
namespace {

thread_local detail::ModulePath labelled_place;
detail::ModulePath (*place_finder)() = nullptr;

}  // namespace

Label::Label(const std::string& name) : outer_(labelled_place) {
  labelled_place = std::make_shared<const std::string>(outer_ ? *outer_ + "." + name : name);
}

Label::~Label() {
  labelled_place = std::move(outer_);
}

namespace detail {

ModulePath current_module_path() {
  return labelled_place || place_finder == nullptr ? labelled_place : place_finder();
}

void set_module_finder(ModulePath (*finder)()) {
  place_finder = finder;
}

std::string name_in_module(std::string_view name, const ModulePath& place) {
  return std::string(name) + (place && !place->empty() ? " in " + *place : "");
}

}  // namespace detail
}  // namespace slimgrad
