#include "profile/charts.h"

#include <algorithm>
#include <cmath>

#include "profile/summary.h"

namespace slimgrad::detail {
namespace {

/// From zero to a little above the largest value, with ticks at round ones.
struct ChartAxis {
  static ChartAxis of_bytes(int64_t most) {
    const auto end = static_cast<double>(std::max<int64_t>(most, 4)) * 1.06;
    return {end, std::exp2(std::ceil(std::log2(end / 6))),
            [](double bytes) { return format_bytes(static_cast<int64_t>(bytes)); }};
  }

  static ChartAxis of_seconds(double end) {
    end = std::max(end, 1e-6);
    double stride = std::pow(10, std::floor(std::log10(end / 2)));
    if (end / stride > 6) stride *= end / stride > 12 ? 5 : 2;
    return {end, stride, format_seconds};
  }

  [[nodiscard]] std::string label(double value) const { return value == 0 ? "0" : format(value); }

  double end;
  double stride;
  std::string (*format)(double);
};

/// Positions are in the axes' units.
class Chart {
 public:
  static constexpr double kWidth = 620;

  Chart(ChartAxis across, ChartAxis up) : across_(across), up_(up) {
    for (int i = 0; i * up.stride <= up.end; ++i) {
      add_line("grid", 0, i * up.stride, across.end, i * up.stride);
      add_text("end", 0, i * up.stride, up.label(i * up.stride), -8, 4);
    }
    for (int i = 0; i * across.stride <= across.end; ++i) {
      add_text("middle", i * across.stride, 0, across.label(i * across.stride), 0, 18);
    }
  }

  [[nodiscard]] std::string point(double x, double y) const { return pixel_x(x) + "," + pixel_y(y) + " "; }

  void add(const Markup& shape) { shapes_ += shape; }

  void add_line(const char* style, double x1, double y1, double x2, double y2) {
    add(Markup::element("polyline", {{"class", style}, {"points", point(x1, y1) + point(x2, y2)}}));
  }

  /// `right` and `down` are in pixels.
  void add_text(const char* anchor, double x, double y, const std::string& text, double right, double down) {
    add(Markup::element("text", {{"text-anchor", anchor}, {"x", pixel_x(x, right)}, {"y", pixel_y(y, down)}}, text));
  }

  void add_dot(const char* style, double x, double y, const std::string& tip) {
    add(Markup::element("circle", {{"class", style}, {"cx", pixel_x(x)}, {"cy", pixel_y(y)}, {"r", "4"}},
                        Markup::element("title", tip)));
  }

  [[nodiscard]] Markup svg(const char* id, const char* description) const {
    const std::string box = "0 0 " + format_fixed(kLeft + kWidth + kMargin, 0) + " " + pixel_y(0, kMargin);
    return Markup::element("svg", {{"id", id}, {"viewBox", box}, {"role", "img"}, {"aria-label", description}},
                           shapes_);
  }

 private:
  static constexpr double kHeight = 200;
  static constexpr double kLeft = 68;
  static constexpr double kMargin = 28;

  [[nodiscard]] std::string pixel_x(double x, double right = 0) const {
    return format_fixed(kLeft + kWidth * x / across_.end + right, 1);
  }
  [[nodiscard]] std::string pixel_y(double y, double down = 0) const {
    return format_fixed(kMargin + kHeight * (1 - y / up_.end) + down, 1);
  }

  ChartAxis across_;
  ChartAxis up_;
  Markup shapes_;
};

int64_t varying_bytes(const Profile::Moment& moment) {
  return moment.gradient_bytes + moment.activation_bytes;
}

/// The highest moment in each stretch of `seconds`, so that the page's size doesn't depend on the step's.
std::vector<Profile::Moment> thinned(const std::vector<Profile::Moment>& timeline, double seconds) {
  std::vector<Profile::Moment> moments;
  for (const Profile::Moment& moment : timeline) {
    const double start = moments.size() < 2 ? 0 : moments[moments.size() - 2].seconds;
    if (moments.empty() || moment.seconds - start > seconds) {
      moments.push_back(moment);
    } else if (varying_bytes(moment) > varying_bytes(moments.back())) {
      moments.back() = moment;
    } else {
      moments.back().seconds = moment.seconds;
    }
  }
  return moments;
}

/// Each phase gets a line at its end, and its name where there is room.
void mark_phases(Chart& chart, const Profile& profile, double top) {
  double start = 0;
  for (auto moment = profile.timeline.begin(); moment != profile.timeline.end(); ++moment) {
    const bool is_last = std::next(moment) == profile.timeline.end();
    if (!is_last && std::next(moment)->phase == moment->phase) continue;
    const double pixels = Chart::kWidth * (moment->seconds - start) / profile.seconds;
    const std::string name(name_of(moment->phase));
    if (pixels > 7 * static_cast<double>(name.size())) {
      chart.add_text("middle", (start + moment->seconds) / 2, top, name, 0, -8);
    } else if (is_last && moment->phase == Profile::Phase::kOptimizer) {
      chart.add_text("end", moment->seconds, top, name, 20, -8);
    }
    if (!is_last && pixels > 2) chart.add_line("border", moment->seconds, 0, moment->seconds, top);
    start = moment->seconds;
  }
}

}  // namespace

Markup timeline_chart(const Profile& profile) {
  const ChartAxis up = ChartAxis::of_bytes(total_bytes(profile));
  Chart chart(ChartAxis::of_seconds(profile.seconds), up);
  const std::vector<Profile::Moment> moments = thinned(profile.timeline, profile.seconds / Chart::kWidth);
  const int64_t fixed_bytes = profile.weight_bytes + profile.optimizer_bytes;
  // Each layer reaches down to zero, behind the next.
  const auto add_layer = [&](const char* style, const auto& bytes_at) {
    std::string points = chart.point(0, 0);
    double start = 0;
    for (const Profile::Moment& moment : moments) {
      const auto bytes = static_cast<double>(bytes_at(moment));
      points += chart.point(std::exchange(start, moment.seconds), bytes) + chart.point(moment.seconds, bytes);
    }
    chart.add(Markup::element("polygon", {{"class", style}, {"points", points + chart.point(start, 0)}}));
  };
  add_layer("activations", [&](const auto& moment) { return fixed_bytes + varying_bytes(moment); });
  add_layer("gradients", [&](const auto& moment) { return fixed_bytes + moment.gradient_bytes; });
  add_layer("state", [&](const auto&) { return fixed_bytes; });
  add_layer("weights", [&](const auto&) { return profile.weight_bytes; });
  mark_phases(chart, profile, up.end);
  return chart.svg("timeline", "Live bytes over the step");
}

Markup forecast_chart(const Profile& profile) {
  int64_t most_bytes = profile.peak_bytes;
  double most_seconds = profile.seconds;
  for (const Profile::Forecast& forecast : profile.forecasts) {
    most_bytes = std::max(most_bytes, forecast.peak_bytes);
    most_seconds = std::max(most_seconds, forecast.seconds);
  }
  Chart chart(ChartAxis::of_bytes(most_bytes), ChartAxis::of_seconds(1.1 * most_seconds));
  const TextTable table = forecast_table(profile);
  std::string curve;
  for (size_t i = 0; i < profile.forecasts.size(); ++i) {
    const auto bytes = static_cast<double>(profile.forecasts[i].peak_bytes);
    const double seconds = profile.forecasts[i].seconds;
    const auto& cells = table[i + 1];
    curve += chart.point(bytes, seconds);
    chart.add_dot("activations", bytes, seconds, "budget " + cells[0] + ": " + cells[1] + ", " + cells[2]);
    if (i == 0) chart.add_text("start", bytes, seconds, "no budget", -2, -10);
    if (i + 1 == profile.forecasts.size()) chart.add_text("end", bytes, seconds, "min", -9, 4);
  }
  chart.add(Markup::element("polyline", {{"class", "curve"}, {"points", curve}}));
  const auto now_bytes = static_cast<double>(profile.peak_bytes);
  chart.add_dot("gradients", now_bytes, profile.seconds, headline(profile));
  chart.add_text("middle", now_bytes, profile.seconds, profile.words.is_estimate ? "plain" : "now", 0, 20);
  return chart.svg("forecasts", "Predicted time over predicted peak");
}

}  // namespace slimgrad::detail
