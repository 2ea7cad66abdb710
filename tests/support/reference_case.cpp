#include "tests/support/reference_case.h"

#include <cmath>

namespace titanite::test {
namespace {

struct Tolerance {
    double loss, grad_norm, update;
};

// In bf16, `update` bounds all the tensors together. Rounding flips a router's choices, so MoE gets more room.
constexpr Tolerance bf16_dense{5e-3, 1e-1, 1.2e-1};
constexpr Tolerance bf16_moe{2e-2, 5e-1, 6e-1};

Tolerance tolerance_of(const ReferenceCase& reference, bool bf16) {
    const Json& own = reference.expected["tolerance"];
    if (!bf16) return {own["loss"], own["grad_norm"], own["update"]};
    const std::string type = read_json(reference.folder / "model/config.json")["model_type"];
    return type.ends_with("moe") ? bf16_moe : bf16_dense;
}

bool asks_for_bf16(const Words& flags) { return std::find(flags.begin(), flags.end(), "bf16") != flags.end(); }

double squared_distance(const Weights& a, const Weights& b) {
    double sum = 0;
    for (size_t i = 0; i < a.values.size(); i++) sum += std::pow(static_cast<double>(a.values[i]) - b.values[i], 2);
    return sum;
}

// Returns the largest error in a loss.
double check_steps(const Json& expected, const std::vector<Json>& actual, const Tolerance& tolerance) {
    REQUIRE(actual.size() == expected.size());
    double worst = 0;
    for (size_t i = 0; i < actual.size(); i++) {
        const auto error = [&](const char* key) {
            return std::abs(actual[i][key].get<double>() / expected[i][key].get<double>() - 1);
        };
        for (const char* key : {"step", "tokens", "label_tokens"}) CHECK(actual[i][key] == expected[i][key]);
        CHECK(error("loss") <= tolerance.loss);
        CHECK(error("grad_norm") <= tolerance.grad_norm);
        worst = std::max(worst, error("loss"));
    }
    return worst;
}

// The distance from the expected weights, over the length of the expected update.
void check_weights(const fs::path& folder, const WeightMap& actual, double tolerance, bool pooled) {
    const WeightMap initial = read_weights(folder / "model"), expected = read_weights(folder / "expected.safetensors");
    REQUIRE(actual.size() == expected.size());
    double misses = 0, moves = 0;
    for (const auto& entry : expected) {
        const std::string& name = entry.first;
        INFO(name);
        REQUIRE(actual.at(name).shape == entry.second.shape);
        const double miss = squared_distance(actual.at(name), entry.second),
                     move = squared_distance(initial.at(name), entry.second);
        if (!pooled) CHECK(std::sqrt(miss / move) <= tolerance);
        misses += miss;
        moves += move;
    }
    CHECK(std::sqrt(misses / moves) <= tolerance);
}

}  // namespace

Words ReferenceCase::train_words(const fs::path& out) const {
    Words result = words("train") +
                   Words{"--out",         out,        "--device",       "cpu", "--no-shuffle", "--save-dtype", "fp32",
                         "--lr-schedule", "constant", "--warmup-steps", "0"};
    for (const auto& flag : expected["flags"].items()) result = result + Words{"--" + flag.key(), flag.value().dump()};
    return result;
}

void ReferenceCase::check_training(int ranks, const Words& flags, const Words& environment) const {
    INFO(folder.filename().string(), " on ", ranks, " ranks");
    const Scratch scratch;
    succeed(train_words(scratch / "run") + flags, ranks, environment);
    check_run(scratch / "run", asks_for_bf16(flags));
}

void ReferenceCase::check_run(const fs::path& out, bool bf16) const {
    const Tolerance tolerance = tolerance_of(*this, bf16);
    const double loss_error = check_steps(expected["steps"], read_lines(out / "metrics.jsonl"), tolerance);
    if (bf16) CHECK(loss_error > 1e-6);  // or nothing was rounded
    check_weights(folder, read_weights(out / "model"), tolerance.update, bf16);
}

void ReferenceCase::check_first_steps(int steps, int ranks, const Words& flags, const Words& environment) const {
    INFO(folder.filename().string(), " on ", ranks, " ranks");
    const Scratch scratch;
    succeed(train_words(scratch / "run") + flags + Words{"--steps", std::to_string(steps)}, ranks, environment);
    check_steps(Json(expected["steps"].begin(), expected["steps"].begin() + steps),
                read_lines(scratch / "run/metrics.jsonl"), tolerance_of(*this, asks_for_bf16(flags)));
}

Words ReferenceCase::generate_words() const {
    const Json& asked = expected["generate"];
    Words result{"generate",
                 "--model",
                 folder / "model",
                 "--prompt",
                 asked["prompt"],
                 "--max-new-tokens",
                 asked["max-new-tokens"].dump()};
    for (const Json& image : asked.value("images", Json::array()))
        result = result + Words{"--image", folder / image.get<std::string>()};
    return result;
}

}  // namespace titanite::test
