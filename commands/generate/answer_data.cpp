#include "commands/generate/answer_data.h"

#include <omp.h>
#include <unistd.h>

#include "commands/generate/answerer.h"
#include "commands/setup/machine.h"
#include "commands/setup/open_data.h"
#include "core/log.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "data/loader.h"

namespace titanite {
namespace {

constexpr double seconds_between_exchanges = 1;
constexpr size_t most_remarks = 10;

// It is read whole, pixels too, and only its shape is kept.
std::pair<SampleReport, int64_t> measure_question(const Questions& questions, int64_t index) {
    SampleReport report{.place = index, .index = index};
    const SampleReader reader(questions.dataset, questions.encoder, {});
    try {
        const Sample prompt = questions.at(index).prompt;
        int64_t bytes_read = 0;
        PackedSamples().append(prompt, reader.processor(), bytes_read, {.tokens = false});
        report.shape = prompt.shape();
        report.warnings = prompt.warnings;
        if (!report.warnings.empty()) report.where = questions.dataset.place(index);
        return {report, answer_limit(questions.settings, questions.encoder.options().max_tokens, prompt)};
    } catch (const InputError& error) {
        reader.blame(report, error);
        return {report, 0};
    }
}

struct Survey {
    std::deque<Answerer::Task> mine;
    std::vector<int64_t> good;  // the indices of all ranks' tasks
};

// A bad record stops the command before any time is spent on answers.
Survey survey_questions(const Questions& questions, bool skips, const World& world) {
    const auto measured =
        map_on_threads(divide_up(questions.dataset.size() - world.rank(), world.size()), omp_get_max_threads(),
                       [&](int64_t n) { return measure_question(questions, n * world.size() + world.rank()); });
    Survey survey;
    std::vector<SampleReport> reports;
    for (const auto& [report, limit] : measured) {
        reports.push_back(report);
        if (report.problem.empty()) survey.mine.push_back({report.index, report.shape, limit});
    }
    std::set<std::string> warned;
    size_t skipped = 0;
    for (const SampleReport& report : merge_reports(world.all_gather(serialize(reports, 0)))) {
        for (const std::string& warning : report.warnings) {
            if (warned.size() < most_remarks && warned.insert(warning).second)
                log::warning(report.where.text() + ": " + warning);
        }
        if (report.problem.empty()) {
            survey.good.push_back(report.index);
            continue;
        }
        stop_unless_skippable(report, report.where, skips);
        if (++skipped <= most_remarks)
            log::warning(fmt::format("skipping {}: {}", report.where.text(), report.problem));
    }
    if (survey.good.empty()) throw InputError("every sample is bad; correct them as listed above");
    if (skipped > 0) log::warning("skipped " + count_of(static_cast<int64_t>(skipped), "bad sample"));
    return survey;
}

Json line_of(const Answer& answer, const Place& place) {
    Json line{{"prediction", answer.text}};
    if (answer.reference) {
        line["reference"] = *answer.reference;
        line["exact_match"] = is_same_answer(answer.text, *answer.reference);
    }
    line.update({{"tokens", answer.tokens}, {"cut", answer.is_cut}});
    line.update(place.json());
    return line;
}

// Holds each line back until those before it have come.
class AnswerLog {
public:
    explicit AnswerLog(std::vector<int64_t> order) : order_(std::move(order)) {}

    void add(int64_t index, const Json& line) {
        answered_++;
        tokens_ += line["tokens"].get<int64_t>();
        cut_ += line["cut"] == true ? 1 : 0;
        references_ += line.contains("reference") ? 1 : 0;
        matches_ += line.value("exact_match", false) ? 1 : 0;
        waiting_[index] = json_line(line);
    }

    void print() {
        for (; printed_ < order_.size() && waiting_.contains(order_[printed_]); printed_++) {
            if (isatty(STDOUT_FILENO) != 0) log::end_progress();
            fmt::print("{}", waiting_.extract(order_[printed_]).mapped());
        }
        if (std::fflush(stdout) != 0) throw RunError("cannot write to standard output");
        if (is_complete() || shown_.seconds() < (log::on_terminal() ? 0.5 : 10)) return;
        std::string text = fmt::format("answered {}/{}", answered_, order_.size());
        if (answered_ > 0) {
            const double each = clock_.seconds() / static_cast<double>(answered_);
            text +=
                fmt::format("  {} left", format_duration(each * static_cast<double>(std::ssize(order_) - answered_)));
        }
        log::progress(text);
        shown_ = {};
    }

    bool is_complete() const { return answered_ == std::ssize(order_); }

    void sum_up() const {
        log::note(fmt::format("answered {}/{} with {} in {:.3f} s", answered_, order_.size(),
                              count_of(tokens_, "token"), clock_.seconds()));
        if (cut_ > 0)
            log::warning(fmt::format("the limit cut {}; --max-new-tokens allows more", count_of(cut_, "answer")));
        if (references_ == 0) return;
        log::note(fmt::format("exact match: {:.1f}% ({} of {})",
                              100 * static_cast<double>(matches_) / static_cast<double>(references_), matches_,
                              references_));
    }

private:
    std::vector<int64_t> order_;
    std::map<int64_t, std::string> waiting_;
    size_t printed_ = 0;
    int64_t answered_ = 0, tokens_ = 0, cut_ = 0, references_ = 0, matches_ = 0;
    Stopwatch clock_;
    Stopwatch shown_;
};

}  // namespace

void answer_data(const Settings& settings, const ModelSource& source, World& world) {
    const Machine machine(settings.machine, Layout{.fsdp = world.size()}, world, &source.spec);
    const Dataset dataset = open_dataset(settings.data, DataUse::scoring, source.encoder, world, /*reads=*/true);
    const Questions questions{dataset, source.encoder, settings.generate};
    Survey survey = survey_questions(questions, settings.data.skip_bad_samples, world);
    Mesh alone(*machine.device);
    const auto model = build_model(source, alone, settings.seed);
    Answerer answerer(*model, questions, std::move(survey.mine), settings.seed);

    AnswerLog answers(std::move(survey.good));
    while (!answers.is_complete()) {
        Json mine = Json::array();
        for (const Stopwatch clock; !answerer.is_done() && clock.seconds() < seconds_between_exchanges;) {
            for (const Answer& answer : answerer.advance())
                mine.push_back({answer.index, line_of(answer, dataset.place(answer.index))});
        }
        for (const std::string& text : world.all_gather(json_line(mine))) {
            for (const Json& entry : Json::parse(text)) answers.add(entry[0], entry[1]);
        }
        if (world.rank() == 0) answers.print();
    }
    answers.sum_up();
}

}  // namespace titanite
