// A small checkpoint with data, and what transformers gets from them. See tests/fixtures/README.md.
#pragma once

#include "tests/support/program.h"

namespace titanite::test {

inline const Words case_names{"llama",       "mistral",    "smollm3",        "qwen2",  "qwen3",
                              "qwen3-moe",   "vl-dense",   "vl-moe",         "vl-odd", "qwen35-vl",
                              "qwen35-text", "qwen35-moe", "qwen35-moe-text"};

// The distance from the expected weights over the length of the expected update, so 1 for what never learns. It is
// for each tensor, or for each part of the model: the ViT, the experts, attention, the MLPs and the rest.
std::map<std::string, double> update_errors(const WeightMap& initial, const WeightMap& expected,
                                            const WeightMap& actual, bool by_part);

class ReferenceCase {
public:
    explicit ReferenceCase(const std::string& name)
        : results(fixture(name)),
          expected(read_json(results / "expected.json")),
          folder(fixture(expected.value("base", name))) {}

    // `command --model ... --data ...`
    Words words(const std::string& command) const {
        return {command, "--model", folder / "model", "--data", folder / "data.jsonl"};
    }

    // The run that should match transformers. A later flag replaces the one here, but --data adds to it.
    Words train_words(const fs::path& out) const;

    // Trains, and compares every step and every final weight.
    void check_training(int ranks, const Words& flags = {}, const Words& environment = {}) const;
    void check_run(const fs::path& out, bool bf16) const;  // the comparison alone
    void check_fp8_run(const fs::path& out) const;         // of its losses, however many steps it took
    double update_tolerance(bool bf16) const;

    // Trains only so far, and compares those steps.
    void check_first_steps(int steps, int ranks, const Words& flags, const Words& environment) const;

    // For the cases that have a greedy answer.
    Words generate_words() const;
    std::string greedy_answer() const { return expected["generate"]["text"].get<std::string>() + "\n"; }

    const fs::path results;
    const Json expected;
    const fs::path folder;  // with the model and the data
};

}  // namespace titanite::test
