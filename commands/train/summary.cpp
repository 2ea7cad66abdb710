#include "commands/train/summary.h"

#include <fmt/format.h>

#include <cmath>
#include <fstream>

#include "commands/train/run_folder.h"
#include "core/json.h"
#include "core/text.h"

namespace titanite {
namespace {

constexpr int64_t most_columns = 60;
constexpr int rows = 8;

struct Point {
    int64_t step;
    double loss;
};

struct History {
    std::vector<Point> training;
    std::vector<Point> evaluation;
    int64_t tokens = 0;
    double seconds = 0;
    double data_seconds = 0;
};

History read_history(const fs::path& metrics) {
    History history;
    std::ifstream file(metrics);
    for (std::string line; std::getline(file, line);) {
        if (const size_t ranks = line.find(R"(,"ranks":)"); ranks != line.npos)
            line.replace(ranks, line.npos, "}");  // most of it
        const Json step = Json::parse(line, nullptr, false);
        if (!step.is_object() || !step.contains("loss")) continue;
        history.training.push_back({step["step"], step["loss"]});
        if (step.value("eval_loss", Json()).is_number())
            history.evaluation.push_back({step["step"], step["eval_loss"]});
        history.tokens += step.value("tokens", int64_t{0});
        history.seconds += step.value("seconds", 0.0);
        history.data_seconds += step.value("data_seconds", 0.0);
    }
    return history;
}

// A column shows the mean of its steps, and a short run's steps are spread out.
class Chart {
public:
    explicit Chart(const History& history)
        : first_(history.training.front().step),
          last_(history.training.back().step),
          columns_(std::min(most_columns, 4 * (last_ - first_) + 1)),
          training_(means(history.training)),
          evaluation_(means(history.evaluation)) {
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
    using Curve = std::map<int64_t, double>;  // by column

    Curve means(const std::vector<Point>& points) const {
        Curve curve;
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
    Curve training_;
    Curve evaluation_;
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

}  // namespace

std::map<int64_t, double> read_eval_losses(const fs::path& out) {
    std::map<int64_t, double> losses;
    for (const auto& [step, loss] : read_history(out / metrics_file).evaluation) losses[step] = loss;
    return losses;
}

std::string summarize_run(const fs::path& out, bool has_lora, bool has_vision, bool has_chat) {
    const History history = read_history(out / metrics_file);
    const auto& [training, evaluation, tokens, seconds, data_seconds] = history;
    std::string text;
    if (!training.empty()) {
        if (training.back().step > training.front().step) text = Chart(history).text();
        text += fmt::format("loss (*): {:.4f} at first, {:.4f} at last, over {} at {} a second\n",
                            training.front().loss, training.back().loss, count_of(tokens, "token"),
                            format_count(static_cast<int64_t>(static_cast<double>(tokens) / std::max(seconds, 1e-9))));
        text += fmt::format("the steps waited {:.1f} s for data, which is {:.0f}% of their time\n", data_seconds,
                            100 * data_seconds / std::max(seconds, 1e-9));
    }
    if (!evaluation.empty()) {
        const Point best = *std::ranges::min_element(evaluation, {}, &Point::loss);
        text += fmt::format("eval loss (o): {:.4f} at step {}", evaluation.back().loss, evaluation.back().step);
        text += best.step == evaluation.back().step
                    ? ", its lowest\n"
                    : fmt::format("; the lowest was {:.4f}, at step {}\n", best.loss, best.step);
        if (const fs::path kept = checkpoint_path(out, best.step);
            best.step != evaluation.back().step && fs::exists(kept))
            text += fmt::format("that step's model: titanite export --checkpoint {} --out DIR\n", for_shell(kept));
    }
    if (has_lora)
        text += fmt::format("the adapter is in {}, and is merged into the model\n", (out / "adapter").string());
    return text + fmt::format("curves: tensorboard --logdir {}\ntry it: titanite generate --model {} {}",
                              for_shell(out / "tensorboard"), for_shell(out / "model"),
                              !has_chat    ? "--raw --prompt 'Once upon a time'"
                              : has_vision ? "--prompt 'What is this?' --image PHOTO"
                                           : "--prompt 'Who are you?'");
}

}  // namespace titanite
