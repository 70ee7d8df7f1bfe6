#include "budget/module_path.h"

#include <slimgrad/scope.h>

namespace slimgrad {
namespace {

thread_local detail::ModulePath labelled_path;
detail::ModulePath (*module_finder)() = nullptr;

}  // namespace

Label::Label(const std::string& name) : outer_(labelled_path) {
  labelled_path = std::make_shared<const std::string>(outer_ ? *outer_ + "." + name : name);
}

Label::~Label() {
  labelled_path = std::move(outer_);
}

namespace detail {

ModulePath current_module_path() {
  return labelled_path || module_finder == nullptr ? labelled_path : module_finder();
}

bool has_label() {
  return labelled_path != nullptr;
}

void set_module_finder(ModulePath (*finder)()) {
  module_finder = finder;
}

std::string name_in_module(std::string_view name, const ModulePath& path) {
  return std::string(name) + (path && !path->empty() ? " in " + *path : "");
}

}  // namespace detail
}  // namespace slimgrad
