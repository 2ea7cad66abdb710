// A run that is quick enough to stop, damage and resume many times over, and how to compare two runs.
#pragma once

#include <set>

#include "commands/train/run_folder.h"
#include "tests/commands/train/live_run.h"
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

inline double loss_of(const Words& flags) { return succeed(Words{"eval", "--json"} + flags).json_lines()[0]["loss"]; }

inline std::string type_of(const fs::path& model) { return read_weights(model).begin()->second.dtype; }

// An `environment` in which a shell runs `script` in the program's place, and finds the program in $program.
inline Words wrapped_in(const Scratch& scratch, const std::string& script) {
    const fs::path path =
        scratch.write("wrapper", fmt::format("#!/bin/sh\nexport CUDA_VISIBLE_DEVICES=\nprogram={}\n{}\n",
                                             fs::absolute(program_path()).string(), script));
    fs::permissions(path, fs::perms::owner_all);
    return {"TITANITE=" + path.string()};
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

    int64_t steps_done() const { return std::ranges::count(peek(out / "metrics.jsonl"), '\n'); }
    void await_steps(LiveRun& run, int64_t steps) const {
        const bool reached = run.await([&] { return steps_done() >= steps; });
        REQUIRE_MESSAGE(reached, run.errors());
    }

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
