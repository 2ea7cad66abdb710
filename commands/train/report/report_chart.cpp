#include "commands/train/report/report_chart.h"

#include <cmath>

#include "commands/train/report/html.h"
#include "core/extent.h"
#include "core/text.h"

namespace titanite {
namespace {

constexpr int64_t most_points = 300;  // so that a long run's page is no larger than a short one's

// Each point is the mean of some neighbours.
Curve thinned(const Curve& curve, double scale) {
    const Cuts cuts = Cuts::even(std::ssize(curve), static_cast<int>(std::min(std::ssize(curve), most_points)));
    Curve points;
    for (int part = 0; part < cuts.size(); part++) {
        double sum = 0;
        for (int64_t i = cuts[part].first; i < cuts[part].end(); i++) sum += curve[i].value;
        points.push_back({curve[cuts[part].end() - 1].step, scale * sum / static_cast<double>(cuts[part].count)});
    }
    return points;
}

// Takes values to pixels. Its ticks are 1, 2 or 5 times a power of ten apart, and its ends are ticks.
class Axis {
public:
    Axis(double low, double high, double from, double to, double least_gap) : from_(from), to_(to) {
        const double size = std::max(std::abs(low), std::abs(high));
        const double rough = std::max({(high - low) / 5, least_gap, high - low > size / 100 ? 0 : size / 100});
        const double power = rough > 0 ? std::pow(10, std::floor(std::log10(rough))) : 1;
        gap_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
        first_ = std::floor(low / gap_);
        gaps_ = std::max(1, static_cast<int>(std::ceil(high / gap_ - first_)));
    }

    int ticks() const { return gaps_ + 1; }
    double tick(int index) const { return (first_ + index) * gap_; }
    double pixel(double value) const { return from_ + (to_ - from_) * (value / gap_ - first_) / gaps_; }

private:
    double from_;
    double to_;
    double gap_;
    double first_;  // in gaps
    int gaps_;
};

std::string tick_text(double value) {
    const bool is_count = std::abs(value) >= 1000 && std::abs(value) < 1e8;
    return is_count ? format_count(std::llround(value)) : fmt::format("{:.4g}", value);
}

std::string draw_curve(const Curve& curve, const Axis& x, const Axis& y, const char* kind, bool with_dots) {
    std::string line, dots;
    for (const auto& [step, value] : curve) {
        const double left = x.pixel(static_cast<double>(step)), top = y.pixel(value);
        line += fmt::format("{:.1f},{:.1f} ", left, top);
        if (with_dots) {
            dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>step {}: {:.5g}</title></circle>)",
                                left, top, step, value);
        }
    }
    return curve.empty() ? "" : fmt::format(R"(<g class="{}"><polyline points="{}"/>{}</g>)", kind, line, dots);
}

}  // namespace

std::string draw_chart(const std::string& title, const Curve& training, const Curve& held_out, double scale) {
    const Curve steps = thinned(training, scale), evaluations = thinned(held_out, scale);
    Curve all = steps;
    all.insert(all.end(), evaluations.begin(), evaluations.end());
    if (all.empty()) return "";
    const auto [low, high] = std::ranges::minmax(all, {}, &Point::value);
    const Axis x(0, static_cast<double>(std::ranges::max(all, {}, &Point::step).step), 62, 340, 1);
    const Axis y(low.value, high.value, 176, 10, 0);

    std::string svg;
    for (int i = 0; i < y.ticks(); i++) {
        svg += fmt::format(R"(<path d="M62 {0:.1f}H340"/><text x="56" y="{0:.1f}" dy="4" text-anchor="end">{1}</text>)",
                           y.pixel(y.tick(i)), tick_text(y.tick(i)));
    }
    for (int i = 0; i < x.ticks(); i++) {
        svg += fmt::format(R"(<text x="{:.1f}" y="193" text-anchor="middle">{}</text>)", x.pixel(x.tick(i)),
                           tick_text(x.tick(i)));
    }
    svg += draw_curve(steps, x, y, "training", steps.size() == 1) + draw_curve(evaluations, x, y, "held-out", true);
    return fmt::format(R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 364 200" role="img" aria-label="{0}">)"
                       "{1}</svg></figure>\n",
                       escape_html(title), svg);
}

}  // namespace titanite
