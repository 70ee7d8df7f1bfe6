#include "profile/markup.h"

namespace slimgrad::detail {

Markup::Markup(const std::string& text) {
  for (const char c : text) {
    const bool is_special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    source_ += is_special ? "&#" + std::to_string(c) + ";" : std::string(1, c);
  }
}

Markup Markup::element(const char* tag, Attributes attributes, const Markup& content) {
  Markup markup;
  markup.source_ = std::string("<") + tag;
  for (const auto& [name, value] : attributes) {
    markup.source_ += std::string(" ") + name + "=\"" + Markup(value).source_ + '"';
  }
  markup.source_ += ">" + content.source_ + "</" + tag + ">";
  return markup;
}

Markup& Markup::operator+=(const Markup& more) {
  source_ += more.source_;
  return *this;
}

}  // namespace slimgrad::detail
