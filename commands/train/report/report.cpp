#include "commands/train/report/report.h"

#include <fmt/format.h>

#include <fstream>

#include "commands/flags/flags.h"
#include "commands/train/report/html.h"
#include "commands/train/report/report_chart.h"
#include "commands/train/report/summary.h"
#include "core/publish.h"
#include "core/text.h"

namespace titanite {
namespace {

constexpr std::string_view first_line =
    R"(<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="titanite">)";

// The policy holds even if some text should get past escape_html().
constexpr std::string_view page_head = R"(
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: #8884; --soft: #808890; --training: #3b82d6; --held-out: #e0781e }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 .4rem; border-bottom: 1px solid var(--faint) }
h3, figcaption { font-size: .9rem; font-weight: 600; margin: .4rem 0 }
p { margin: .4rem 0 }
small, th, dt { color: var(--soft); font-weight: 400 }
th, td { padding: .1rem 1.5rem .1rem 0; text-align: right; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th:first-child { text-align: left }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: .8rem }
figure { margin: 0 }
svg text { font-size: 11px; fill: var(--soft) }
svg path { stroke: var(--faint) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round }
circle { fill: currentColor }
.training { color: var(--training) }
.held-out { color: var(--held-out) }
pre { font-size: 13px; white-space: pre-wrap; margin: .3rem 0; padding: .6rem; border: 1px solid var(--faint); border-radius: 4px }
img { vertical-align: middle; margin: 2px }
.hit { background: #22aa4444 }
.miss { background: #ee443344; text-decoration: underline dotted }
dl { columns: 20rem; font-size: .9rem }
dl div { display: flex; gap: 1rem; justify-content: space-between; break-inside: avoid }
dt { white-space: nowrap }
dd { margin: 0; text-align: right }
</style>
)";

std::string section(const char* title, const std::string& content) {
    return content.empty() ? "" : fmt::format("<h2>{}</h2>\n{}\n", title, content);
}

std::string in_grid(const std::string& charts) { return "<div class=\"charts\">\n" + charts + "</div>"; }

// What the loss reports, and what else is measured on held-out data, with the loss first.
std::vector<std::string> figure_names(const History& history) {
    std::vector<std::string> names{"loss"};
    for (const auto& [key, curve] : history.curves()) {
        const bool is_held_out = key.starts_with(eval_prefix);
        const std::string name = key.substr(is_held_out ? eval_prefix.size() : 0);
        const bool is_figure = is_held_out || name.starts_with("reward") || name.ends_with("accuracy");
        if (is_figure && std::ranges::count(names, name) == 0) names.push_back(name);
    }
    return names;
}

std::string progress_of(const Report& report) {
    const History& history = report.history;
    const Curve& losses = history.curve("loss");
    const double seconds = history.sum("seconds"), tokens = history.sum("tokens");
    std::string text = fmt::format("{} step {} of {}", report.is_finished ? "Finished after" : "At",
                                   losses.empty() ? 0 : losses.back().step, report.steps);
    if (seconds > 0) {
        text += fmt::format(": {} in {}, at {} a second", count_of(static_cast<int64_t>(tokens), "token"),
                            format_duration(seconds), format_count(static_cast<int64_t>(tokens / seconds)));
    }
    if (const Curve& peaks = history.curve("peak_bytes"); !peaks.empty())
        text +=
            ", in " + format_bytes(static_cast<int64_t>(std::ranges::max(peaks, {}, &Point::value).value)) + " a rank";
    return fmt::format("<p>{}.{}</p>\n", text, report.is_finished ? "" : " <small>Reload for later steps.</small>");
}

// Each figure before the run, at the lowest loss, and now.
std::string comparison_of(const History& history) {
    const Curve& losses = history.curve("eval_loss");
    if (losses.empty()) return "";
    const std::array steps{int64_t{0}, lowest_of(losses).step, losses.back().step};
    std::string html = fmt::format("<table><tr><th><th>before step 1<th>at the lowest loss, step {}<th>at step {}\n",
                                   steps[1], steps[2]);
    for (const std::string& name : figure_names(history)) {
        const Curve& curve = history.curve(eval_prefix + name);
        html += "<tr><th>" + escape_html(title_of(name));
        for (const int64_t step : steps) {
            const auto point = std::ranges::find(curve, step, &Point::step);
            if (step == 0 && name == "reward_accuracy") {
                html += "<td>all tied";
                continue;
            }
            html += "<td>" + (point == curve.end() ? "" : format_figure(name, point->value));
        }
    }
    return html + "</table>\n";
}

std::string curves_in(const History& history) {
    std::string charts;
    for (const std::string& name : figure_names(history)) {
        const bool is_share = name.ends_with("accuracy");
        charts += draw_chart(title_of(name) + (is_share ? ", %" : ""), history.curve(name),
                             history.curve(eval_prefix + name), is_share ? 100 : 1);
    }
    charts += draw_chart("learning rate", history.curve("lr"), {});
    charts += draw_chart("gradient norm", history.curve("grad_norm"), {});
    charts += draw_chart("busiest expert, over an even share", history.curve("expert_load_max"), {});
    return fmt::format(R"(<p><small>By step:</small> <b class="training">training</b>{}</p>)",
                       history.curve("eval_loss").empty() ? "" : R"(, <b class="held-out">held out</b>)") +
           in_grid(charts);
}

std::string speed_in(const History& history) {
    return in_grid(
        draw_chart("tokens a second", history.curve("tokens_per_s"), {}) +
        draw_chart("peak memory of a rank's tensors, MiB", history.curve("peak_bytes"), {}, 1.0 / (1 << 20)) +
        draw_chart("seconds waited for data", history.curve("data_seconds"), {}) +
        draw_chart("MFU, %", history.curve("mfu"), {}, 100));
}

}  // namespace

fs::path report_path(const fs::path& out) {
    const fs::path usual = out / "report.html";
    std::string line;
    std::getline(std::ifstream(usual), line);
    return is_absent(usual) || line == first_line ? usual : out / "report-of-run.html";
}

void Report::note_settings(Settings chosen) {
    settings.clear();
    for (const Flag& flag : flags_of(chosen)) {
        const std::string value = fmt::to_string(fmt::join(flag.words(), " "));
        if (flag.belongs_to(chosen.command) && !value.empty() && !(flag.is_switch() && value == "false"))
            settings.emplace_back(flag.name, value);
    }
}

void Report::recover_samples(const fs::path& out) {
    constexpr std::string_view start = "<h2>Held-out samples</h2>\n";
    std::string page;
    std::getline(std::ifstream(report_path(out)), page, '\0');
    const size_t first = page.find(start), end = page.rfind("\n<h2>Settings");
    if (first < end && end != page.npos) samples = page.substr(0, end).substr(first + start.size());
}

void Report::write(const fs::path& out) const {
    std::string html =
        fmt::format("{0}{1}<title>{2}</title>\n<h1>{2}</h1>\n", first_line, page_head, escape_html(out.string()));
    std::string comparison = comparison_of(history);
    if (is_finished && !comparison.empty())
        comparison += "<p>" + escape_html("T" + locate_best_weights(out, history).substr(1)) + "</p>";
    std::string list;
    for (const auto& [name, value] : settings)
        list += fmt::format("<div><dt>{}<dd>{}</div>\n", name, escape_html(value));
    html += progress_of(*this) + section("Held-out data", comparison) + section("Curves", curves_in(history)) +
            section("Speed and memory", speed_in(history)) + section("Held-out samples", samples) +
            section("Settings", "<dl>\n" + list + "</dl>") + "</html>\n";
    write_whole(report_path(out), [&](const fs::path& path) { write_file(path, html); });
}

}  // namespace titanite
