// A run that is quick enough to stop, damage and resume many times over, and how to compare two runs.
#pragma once

#include <set>

#include "commands/train/run_folder.h"
#include "tests/support/reference_case.h"

namespace titanite::test {

using Names = std::set<std::string>;

inline Names names_in(const fs::path& folder) {
    Names names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
    return names;
}

// All that does not depend on the clock.
inline std::vector<Json> numbers_of(const fs::path& out) {
    std::vector<Json> steps;
    for (const Json& line : read_lines(out / "metrics.jsonl"))
        steps.push_back({line["step"], line["loss"], line["grad_norm"], line["lr"], line["tokens"]});
    return steps;
}

inline void check_same_run(const fs::path& a, const fs::path& b) {
    CHECK(numbers_of(a) == numbers_of(b));
    CHECK((read_weights(a / "model") == read_weights(b / "model")));
}

// Shuffled, on a cosine schedule, with batches that straddle the epochs. The model takes a millisecond a step.
struct SmallRun {
    const fs::path kept = fixture("checkpoint-v1");
    Scratch scratch;
    const fs::path out = scratch / "run";

    Words words(const std::string& flags, const fs::path& folder = {}, const fs::path& data = {}) const {
        return Words{"train",
                     "--model",
                     kept / "model",
                     "--data",
                     data.empty() ? kept / "data.jsonl" : data,
                     "--out",
                     folder.empty() ? out : folder} +
               words_of("--batch-size 3 --lr 0.01 --adam-eps 1e-4 --warmup-steps 1 --seed 5 --threads 1 " + flags);
    }
    fs::path checkpoint(int64_t step) const { return checkpoint_path(out, step); }

    void check_as_unbroken(const std::string& flags, int ranks = 1) const {
        const Scratch other;
        succeed(words(flags, other / "run"), ranks);
        check_same_run(out, other / "run");
    }

    // Of a run without an end, as far as its newest checkpoint and two steps more.
    void check_resumes_as_unbroken(int ranks) const {
        const std::string flags = fmt::format("--lr-schedule constant --steps {}", checkpoint_steps(out).at(0) + 2);
        const Outcome outcome = succeed(words(flags + " --resume"), ranks);
        CHECK_MESSAGE(outcome.errors.find("damaged") == std::string::npos, outcome.errors);
        check_as_unbroken(flags, ranks);
    }
};

inline const std::string endless = "--lr-schedule constant --steps 1000000000 ";

}  // namespace titanite::test
