#include "commands/train/report/run_log.h"

#include <fstream>
#include <numeric>
#include <span>

#include "commands/flags/config_file.h"
#include "commands/setup/open_data.h"
#include "commands/train/run_folder.h"
#include "core/json.h"
#include "core/log.h"
#include "core/publish.h"
#include "core/text.h"

namespace titanite {
namespace {

// The share of these ranks' peak that the model's matmuls used; null unless every peak is known.
Json mfu(std::span<const RankMetrics> ranks, double seconds) {
    double flops = 0;
    double peak = 0;
    for (const RankMetrics& rank : ranks) {
        if (rank.peak_flops == 0) return nullptr;
        flops += static_cast<double>(rank.flops);
        peak += rank.peak_flops;
    }
    return flops / (peak * seconds);
}

Json to_json(const StepMetrics& step, const Figures& initial, uint32_t held_out, bool balances_routers) {
    Json ranks = Json::array();
    double data_seconds = 0;
    for (const RankMetrics& rank : step.ranks) {
        data_seconds = std::max(data_seconds, rank.data_seconds);
        ranks.push_back({{"rank", ranks.size()},
                         {"role", rank.role.data()},
                         {"tokens", rank.tokens},
                         {"compute_seconds", rank.compute_seconds},
                         {"wait_seconds", rank.wait_seconds},
                         {"data_seconds", rank.data_seconds},
                         {"mfu", mfu({&rank, 1}, step.seconds)},
                         {"peak_bytes", rank.peak_bytes},
                         {"parameter_bytes", rank.parameter_bytes},
                         {"data_bytes", rank.data_bytes}});
    }
    Json line{{"step", step.step},
              {"loss", step.figures[0].second},
              {"grad_norm", step.grad_norm},
              {"lr", step.lr},
              {"tokens", step.tokens},
              {"label_tokens", step.label_tokens},
              {"seconds", step.seconds},
              {"data_seconds", data_seconds},
              {"tokens_per_s", static_cast<double>(step.tokens) / step.seconds},
              {"mfu", mfu(step.ranks, step.seconds)},
              {"peak_bytes", std::ranges::max(step.ranks, {}, &RankMetrics::peak_bytes).peak_bytes}};
    for (const auto& [name, value] : step.figures) line[name] = value;
    if (step.routers) {
        line["moe_balance_loss"] = balances_routers ? Json(step.routers->balance_loss) : Json();
        line["expert_load_max"] = step.routers->busiest;
        line["experts_idle"] = step.routers->idle;
    }
    for (const auto& [name, value] : initial) line[fmt::format("{}{}{}", initial_prefix, eval_prefix, name)] = value;
    for (const auto& [name, value] : step.evaluation.figures) line[eval_prefix + name] = value;
    if (!initial.empty() || !step.evaluation.figures.empty()) line[held_out_key] = held_out;
    line["ranks"] = ranks;
    return line;
}

// TensorBoard groups its charts by what comes before a slash.
Figures scalars_of(const Json& line) {
    Figures scalars;
    for (const auto& [key, value] : line.items()) {
        if (!value.is_number() || key == "step" || key == held_out_key || key.starts_with(initial_prefix)) continue;
        scalars.emplace_back(key.starts_with(eval_prefix) ? "eval/" + key.substr(eval_prefix.size()) : "train/" + key,
                             value);
    }
    return scalars;
}

// A placed tower may well have little to do, which must not make the decoder's ranks look slow.
void discount_idle_towers(const std::vector<RankMetrics>& ranks, std::vector<double>& seconds) {
    double sum = 0;
    double count = 0;
    for (size_t rank = 0; rank < ranks.size(); rank++) {
        sum += ranks[rank].in_decoder ? seconds[rank] : 0;
        count += ranks[rank].in_decoder ? 1 : 0;
    }
    for (size_t rank = 0; rank < ranks.size(); rank++) {
        if (!ranks[rank].in_decoder) seconds[rank] = std::max(seconds[rank], sum / count);
    }
}

// A run that was cut off has written lines beyond its checkpoint, and perhaps half of one.
int64_t bytes_up_to_step(const fs::path& metrics, int64_t last) {
    constexpr std::string_view start = R"({"step":)";
    if (last > 0 && !is_absent(metrics)) File::open(metrics);  // one that cannot be read is not empty
    std::ifstream file(metrics);
    int64_t bytes = 0;
    for (std::string line; std::getline(file, line) && !file.eof(); bytes += std::ssize(line) + 1) {
        if (!line.starts_with(start) || std::strtoll(&line[start.size()], nullptr, 10) > last) break;
    }
    return bytes;
}

}  // namespace

std::optional<std::pair<int, double>> find_straggler(const std::vector<double>& seconds) {
    const auto slowest = std::max_element(seconds.begin(), seconds.end());
    const double mean = std::accumulate(seconds.begin(), seconds.end(), 0.0) / static_cast<double>(seconds.size());
    if (*slowest <= 1.25 * mean || *slowest <= 1) return std::nullopt;
    return std::pair(static_cast<int>(slowest - seconds.begin()), *slowest / mean);
}

RunLog::RunLog(const fs::path& out, int64_t steps_done, int64_t steps, bool balances_routers, bool skips_samples)
    : folder_(out),
      steps_done_(steps_done),
      steps_(steps),
      last_step_(steps_done),
      metrics_(File::create(folder_ / metrics_file, bytes_up_to_step(folder_ / metrics_file, steps_done))),
      events_(folder_ / "tensorboard", steps_done == 0 ? 0 : steps_done + 1),
      report_{.steps = steps, .history = History::read(folder_ / metrics_file)},
      balances_routers_(balances_routers) {
    if (skips_samples) skipped_ = File::create(folder_ / "skipped.jsonl");
    if (steps_done > 0) report_.recover_samples(folder_);
}

RunLog::~RunLog() {
    if (!report_.is_finished) write_report();
}

void RunLog::write_config(const Settings& settings) {
    report_.note_settings(settings);
    fs::path config = folder_ / "config.toml";
    if (fs::exists(config) && !is_written_by_a_run(config)) config = folder_ / "config-as-run.toml";
    write_if_possible([&] {
        if (fs::exists(config) && !is_as_a_run_wrote_it(config))
            write_file(unused_name(folder_ / "config-earlier.toml"), read_file(config));
        write_whole(config, [&](const fs::path& path) { write_file(path, config_file_text(settings)); });
    });
}

void RunLog::add_initial(const EvaluationResult& evaluation) {
    if (evaluation.figures.empty()) return;
    initial_ = evaluation;
    Json line;
    for (const auto& [name, value] : evaluation.figures) line[eval_prefix + name] = value;
    write_if_possible([&] { events_.add(0, scalars_of(line)); });
    add_evaluation(0, evaluation);
}

void RunLog::add(const StepMetrics& metrics, const DataTally& tally, const DataTally* evaluation) {
    const EvaluationResult initial = std::exchange(initial_, {});
    const uint32_t held_out = (initial.figures.empty() ? metrics.evaluation : initial).checksum;
    const Json line = to_json(metrics, initial.figures, held_out, balances_routers_);
    unwritten_ += json_line(line);
    write_if_possible([&] {
        if (evaluation != nullptr) list_skipped(*evaluation, listed_of_evaluation_);
        list_skipped(tally, listed_);
        events_.add(metrics.step, scalars_of(line));
    });
    flush();
    watch_balance(metrics);
    show_progress(metrics);
    last_step_ = metrics.step;
    report_.history.add(line);
    const bool has_evaluated = !metrics.evaluation.figures.empty();
    if (has_evaluated) add_evaluation(metrics.step, metrics.evaluation);
    if (since_report_.seconds() >= report_interval_ / (has_evaluated ? 5 : 1)) write_report();
}

void RunLog::add_evaluation(int64_t step, const EvaluationResult& evaluation) {
    report_.samples = evaluation.samples;
    std::string text = fmt::format("step {}  eval loss {:.4f}", step, evaluation.figures[0].second);
    for (const auto& [name, value] : evaluation.figures) {
        if (name.ends_with("accuracy") || name == "auc")
            text += fmt::format("  {} {}", title_of(name), format_figure(name, value));
    }
    log::note(text);
}

// Every few seconds, but for no more than a small share of the time. No failure of it is worth a run.
void RunLog::write_report() {
    const Stopwatch clock;
    try {
        report_.write(folder_);
    } catch (const std::exception& error) {
        if (!std::exchange(has_report_failed_, true))
            log::warning(fmt::format("the report is not up to date: {}", error.what()));
    }
    report_interval_ = std::max(5.0, 500 * clock.seconds());
    since_report_ = {};
}

void RunLog::mark_finished() {
    flush();
    report_.is_finished = true;
    write_report();
}

void RunLog::flush() {
    write_if_possible([&] {
        metrics_.append(unwritten_);
        unwritten_.clear();
    });
}

// A disk that is full for a moment is no reason to lose the run.
void RunLog::write_if_possible(const std::function<void()>& write) {
    try {
        write();
    } catch (const RunError& error) {
        if (!std::exchange(has_failed_, true))
            log::warning(fmt::format("{}. The run goes on, and needs room by its next save", error.what()));
    }
}

void RunLog::finish(const DataTally& tally) {
    write_if_possible([&] { list_skipped(tally, listed_); });
    if (last_step_ == steps_) return;
    log::warning(
        fmt::format("samples were left out, so the data ended at step {} of {}, before the learning rate had run its "
                    "course; --steps sets an exact length",
                    last_step_, steps_));
}

void RunLog::list_skipped(const DataTally& tally, size_t& listed) {
    for (; listed < tally.skipped.size(); listed++) {
        if (!skipped_) return;  // the run that was resumed has listed them
        const auto& [index, place, problem] = tally.skipped[listed];
        skipped_->append(skipped_line(place, problem));
    }
}

// Looks at this process's steps 10, 100, 1,000 and so on, and at the last. The first is left out, since libraries warm
// up in it.
void RunLog::watch_balance(const StepMetrics& metrics) {
    const int64_t taken = metrics.step - steps_done_;
    std::vector<double>& seconds = compute_seconds_;
    seconds.resize(metrics.ranks.size());
    for (size_t rank = 0; rank < seconds.size() && taken > 1; rank++)
        seconds[rank] += metrics.ranks[rank].compute_seconds;
    if (taken != next_look_ && metrics.step != steps_) return;
    discount_idle_towers(metrics.ranks, seconds);
    if (const auto slowest = find_straggler(seconds)) {
        log::warning(
            fmt::format("rank {} ({}) is the slowest: it computes {:.0f}% longer than the average, and the others wait",
                        slowest->first, metrics.ranks[slowest->first].role.data(), 100 * (slowest->second - 1)));
    }
    seconds.clear();
    next_look_ *= 10;
}

// The loss and the speed are those of all the steps since the line before.
void RunLog::show_progress(const StepMetrics& metrics) {
    loss_ += metrics.figures[0].second * static_cast<double>(metrics.label_tokens);
    labels_ += metrics.label_tokens;
    tokens_ += metrics.tokens;
    // Plain lines pile up, so they come more rarely as the run goes on.
    const bool due = shown_.seconds() >= (log::on_terminal() ? 0.25 : std::clamp(clock_.seconds() / 20, 2.0, 60.0));
    const int64_t taken = metrics.step - steps_done_;
    if (!due && taken != 1 && metrics.step != steps_) return;
    const double left = clock_.seconds() / static_cast<double>(taken) * static_cast<double>(steps_ - metrics.step);
    log::progress(fmt::format("step {}/{}  loss {:.4f}  lr {:.2e}  {} tokens/s  {} left", metrics.step, steps_,
                              loss_ / static_cast<double>(labels_), metrics.lr,
                              format_count(static_cast<int64_t>(static_cast<double>(tokens_) / shown_.seconds())),
                              format_duration(left)));
    shown_ = {};
    loss_ = 0;
    labels_ = tokens_ = 0;
}

}  // namespace titanite
