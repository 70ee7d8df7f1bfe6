// HTML and SVG, in which text stays text.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

namespace slimgrad::detail {

/// A run of text and elements. Any string that goes into it is escaped.
class Markup {
 public:
  using Attributes = std::initializer_list<std::pair<const char*, std::string>>;

  Markup() = default;
  Markup(const std::string& text);
  Markup(const char* text) : Markup(std::string(text)) {}

  static Markup element(const char* tag, Attributes attributes, const Markup& content = {});
  static Markup element(const char* tag, const Markup& content) { return element(tag, {}, content); }

  Markup& operator+=(const Markup& more);
  friend Markup operator+(Markup first, const Markup& second) { return std::move(first += second); }

  [[nodiscard]] const std::string& source() const { return source_; }

 private:
  std::string source_;
};

}  // namespace slimgrad::detail
