#include "commands/train/report/history.h"

#include <cmath>
#include <fstream>

namespace titanite {

Point lowest_of(const Curve& curve) {
    return *std::ranges::min_element(curve.rbegin(), curve.rend(), {}, &Point::value);
}

History History::read(const fs::path& metrics) {
    History history;
    std::ifstream file(metrics);
    for (std::string line; std::getline(file, line);) {
        if (const size_t ranks = line.find(R"(,"ranks":)"); ranks != line.npos)
            line.replace(ranks, line.npos, "}");  // most of it
        const Json step = Json::parse(line, nullptr, false);
        if (step.is_object() && step.contains("loss")) history.add(step);
    }
    return history;
}

void History::add(const Json& line) {
    if (const Curve& before = curve(held_out_key);
        !before.empty() && line.value(held_out_key, before.back().value) != before.back().value)
        std::erase_if(curves_, [](const auto& entry) { return entry.first.starts_with(eval_prefix); });
    for (const auto& [key, value] : line.items()) {
        if (key == "step" || !value.is_number() || !std::isfinite(value.get<double>())) continue;
        if (key.starts_with(initial_prefix)) {
            curves_[key.substr(initial_prefix.size())].push_back({0, value});
        } else {
            curves_[key].push_back({line["step"], value});
        }
    }
}

const Curve& History::curve(const std::string& key) const {
    static const Curve none;
    const auto found = curves_.find(key);
    return found == curves_.end() ? none : found->second;
}

double History::sum(const std::string& key) const {
    double total = 0;
    for (const Point& point : curve(key)) total += point.value;
    return total;
}

std::string title_of(std::string key) {
    std::ranges::replace(key, '_', ' ');
    return key;
}

std::string format_figure(const std::string& key, double value) {
    return key.ends_with("accuracy") ? fmt::format("{:.1f}%", 100 * value) : fmt::format("{:.4f}", value);
}

}  // namespace titanite
