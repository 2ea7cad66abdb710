#include "commands/train/report/summary.h"

#include <fmt/format.h>

#include <cmath>

#include "commands/train/report/report.h"
#include "commands/train/run_folder.h"
#include "core/json.h"
#include "core/text.h"

namespace titanite {
namespace {

constexpr int64_t most_columns = 60;
constexpr int rows = 8;

// A column shows the mean of its steps, and a short run's steps are spread out.
class Chart {
public:
    Chart(const Curve& training, const Curve& evaluation)
        : first_(training.front().step),
          last_(training.back().step),
          columns_(std::min(most_columns, 4 * (last_ - first_) + 1)),
          training_(means(training)),
          evaluation_(means(evaluation)) {
        for (const auto* curve : {&training_, &evaluation_}) {
            for (const auto& [column, loss] : *curve) {
                low_ = std::min(low_, loss);
                high_ = std::max(high_, loss);
            }
        }
    }

    std::string text() const {
        std::vector<std::string> grid(rows, std::string(columns_, ' '));
        for (const auto& [column, loss] : training_) grid[row_of(loss)][column] = '*';
        for (const auto& [column, loss] : evaluation_) grid[row_of(loss)][column] = 'o';
        std::string text;
        for (int row = 0; row < rows; row++) {
            const std::string label = row == 0 || row == rows - 1 ? fmt::format("{:.4g}", row == 0 ? high_ : low_) : "";
            text += fmt::format("{:>9} |{}\n", label, grid[row].substr(0, grid[row].find_last_not_of(' ') + 1));
        }
        return text + fmt::format("{:>9} +{} {}\n", fmt::format("step {}", first_), std::string(columns_, '-'), last_);
    }

private:
    using Columns = std::map<int64_t, double>;

    Columns means(const Curve& points) const {
        Columns curve;
        std::map<int64_t, int> counts;
        for (const auto& [step, loss] : points) {
            const int64_t column = std::clamp<int64_t>((step - first_) * columns_ / (last_ - first_), 0, columns_ - 1);
            curve[column] += (loss - curve[column]) / ++counts[column];
        }
        return curve;
    }

    int row_of(double loss) const {
        return high_ == low_ ? 0 : static_cast<int>(std::lround((high_ - loss) / (high_ - low_) * (rows - 1)));
    }

    int64_t first_;
    int64_t last_;
    int64_t columns_;
    Columns training_;
    Columns evaluation_;
    double low_ = HUGE_VAL;
    double high_ = -HUGE_VAL;
};

std::string for_shell(const std::string& word) {
    const auto plain = [](unsigned char letter) {
        return std::isalnum(letter) != 0 || std::strchr("/._-+:@", letter) != nullptr;
    };
    if (std::all_of(word.begin(), word.end(), plain)) return word;
    std::string quoted = "'";
    for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
    return quoted + "'";
}

std::string before_and_after(const std::string& key, const Curve& curve) {
    std::string text = fmt::format("{} at step {}", format_figure(key, curve.back().value), curve.back().step);
    if (key.ends_with("reward_accuracy")) return text + ", where 50% is chance";  // before step 1 all pairs tie
    if (curve.size() > 1 && curve.front().step == 0)
        text += fmt::format(", from {} before step 1", format_figure(key, curve.front().value));
    return text;
}

std::string summarize_evaluation(const fs::path& out, const History& history) {
    const Curve& losses = history.curve("eval_loss");
    if (losses.empty()) return "";
    const Point best = lowest_of(losses);
    std::string text = "eval loss (o): " + before_and_after("loss", losses);
    text += best.step == losses.back().step
                ? "; that is its lowest\n"
                : fmt::format("; the lowest was {:.4f}, at step {}\n", best.value, best.step);
    for (const auto& [key, curve] : history.curves()) {
        if (key.starts_with(eval_prefix) && (key.ends_with("accuracy") || key.ends_with("auc")))
            text += fmt::format("{}: {}\n", title_of(key), before_and_after(key, curve));
    }
    return text + locate_best_weights(out, history) + "\n";
}

}  // namespace

std::string locate_best_weights(const fs::path& out, const History& history) {
    Curve losses = history.curve("eval_loss");
    if (losses.empty()) return "";
    const auto place_of = [&](int64_t step) -> std::string {
        if (step == 0) return "those that the run started from";
        if (step == history.curve("loss").back().step) return "in " + (out / "model").string();
        const fs::path kept = checkpoint_path(out, step);
        if (!fs::exists(kept)) return "";
        return fmt::format("step {}'s: titanite export --checkpoint {} --out DIR", step, for_shell(kept));
    };
    const int64_t best = lowest_of(losses).step;
    if (const std::string place = place_of(best); !place.empty()) return "the best weights are " + place;
    std::string text = fmt::format("the best weights, step {}'s, were not saved, as they would be with --keep 1", best);
    std::erase_if(losses, [&](const Point& point) { return place_of(point.step).empty(); });
    return losses.empty() ? text : text + "; the best that remain are " + place_of(lowest_of(losses).step);
}

std::string summarize_run(const fs::path& out, bool has_lora, const std::pair<std::string, std::string>& way_to_try) {
    const History history = History::read(out / metrics_file);
    const Curve& training = history.curve("loss");
    const double tokens = history.sum("tokens"), waited = history.sum("data_seconds");
    const double seconds = std::max(history.sum("seconds"), 1e-9);
    std::string text;
    if (!training.empty()) {
        if (training.back().step > training.front().step) text = Chart(training, history.curve("eval_loss")).text();
        text +=
            fmt::format("loss (*): {:.4f} at first, {:.4f} at last, over {} at {} a second\n", training.front().value,
                        training.back().value, count_of(static_cast<int64_t>(tokens), "token"),
                        format_count(static_cast<int64_t>(tokens / seconds)));
        text += fmt::format("the steps waited {:.1f} s for data, which is {:.0f}% of their time\n", waited,
                            100 * waited / seconds);
    }
    text += summarize_evaluation(out, history);
    if (has_lora)
        text += fmt::format("the adapter is in {}, and is merged into the model\n", (out / "adapter").string());
    text += fmt::format("report: {}\n", report_path(out).string());
    return text + fmt::format("curves: tensorboard --logdir {}\ntry it: titanite {} --model {} {}",
                              for_shell(out / "tensorboard"), way_to_try.first, for_shell(out / "model"),
                              way_to_try.second);
}

}  // namespace titanite
