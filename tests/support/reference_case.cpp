#include "tests/support/reference_case.h"

#include <cmath>

namespace titanite::test {
namespace {

struct Tolerance {
    double loss, grad_norm, update;
};

// In bf16, `update` bounds the tensors of each part together. Rounding flips a router's choices, so MoE gets more room.
constexpr Tolerance bf16_dense{5e-3, 1e-1, 1.2e-1};
constexpr Tolerance bf16_delta_net{5e-3, 1e-1, 2.5e-1};  // twice the error of transformers' own bf16
constexpr Tolerance bf16_moe{2e-2, 5e-1, 6e-1};

Tolerance tolerance_of(const ReferenceCase& reference, bool bf16) {
    const Json& own = reference.expected["tolerance"];
    if (!bf16) return {own["loss"], own["grad_norm"], own["update"]};
    const std::string type = read_json(reference.folder / "model/config.json")["model_type"];
    if (type.find("moe") != std::string::npos) return bf16_moe;
    return type.starts_with("qwen3_5") ? bf16_delta_net : bf16_dense;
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
            return actual[i][key] == expected[i][key]
                       ? 0
                       : std::abs(actual[i][key].get<double>() / expected[i][key].get<double>() - 1);
        };
        for (const char* key : {"step", "tokens", "label_tokens"}) CHECK(actual[i][key] == expected[i][key]);
        CHECK(error("loss") <= tolerance.loss);
        CHECK(error("grad_norm") <= tolerance.grad_norm);
        worst = std::max(worst, error("loss"));
    }
    return worst;
}

void check_weights(const WeightMap& initial, const WeightMap& expected, const WeightMap& actual, double tolerance,
                   bool pooled) {
    REQUIRE(actual.size() == expected.size());
    for (const auto& entry : update_errors(initial, expected, actual, pooled))
        CHECK_MESSAGE(entry.second <= tolerance, entry.first);
}

// Returns the adapter's matrices by the names of their modules, after checking that the model has them merged in.
WeightMap take_adapter(const fs::path& out, const WeightMap& initial, WeightMap& model) {
    WeightMap adapter;
    for (const auto& [name, matrix] : read_weights(out / "adapter"))
        adapter[name.substr(std::string("base_model.model.").size())] = matrix;
    const Json config = read_json(out / "adapter/adapter_config.json");
    const int64_t rank = config["r"];
    for (const auto& [name, a] : adapter) {
        if (!name.ends_with("lora_A.weight")) continue;
        const std::string module = name.substr(0, name.find("lora_A"));
        const Weights& b = adapter.at(module + "lora_B.weight");
        Weights merged = initial.at(module + "weight");
        for (int64_t i = 0, inputs = a.shape[1]; i < std::ssize(merged.values); i++) {
            double sum = 0;
            for (int64_t k = 0; k < rank; k++)
                sum += b.values[i / inputs * rank + k] * a.values[k * inputs + i % inputs];
            merged.values[i] +=
                static_cast<float>(sum * config["lora_alpha"].get<double>() / static_cast<double>(rank));
        }
        CHECK(squared_distance(model.at(module + "weight"), merged) <=
              1e-10 * squared_distance(initial.at(module + "weight"), merged));
        model.erase(module + "weight");
    }
    return adapter;
}

}  // namespace

std::map<std::string, double> update_errors(const WeightMap& initial, const WeightMap& expected,
                                            const WeightMap& actual, bool by_part) {
    const Words parts{"visual.", ".experts.", "_attn.", ".mlp.", ""};  // a tensor is in the first that its name has
    std::map<std::string, double> misses, moves;
    for (const auto& entry : expected) {
        const std::string& name = entry.first;
        REQUIRE_MESSAGE(actual.at(name).shape == entry.second.shape, name);
        const auto part = std::ranges::find_if(parts, [&](const auto& word) { return name.find(word) != name.npos; });
        const std::string group = by_part ? "*" + *part + "*" : name;
        misses[group] += squared_distance(actual.at(name), entry.second);
        moves[group] += squared_distance(initial.at(name), entry.second);
    }
    for (auto& [group, miss] : misses) miss = std::sqrt(miss / moves[group]);
    return misses;
}

double ReferenceCase::update_tolerance(bool bf16) const { return tolerance_of(*this, bf16).update; }

Words ReferenceCase::train_words(const fs::path& out) const {
    Words result = words("train") +
                   Words{"--out",         out,        "--device",       "cpu", "--no-shuffle", "--save-dtype", "fp32",
                         "--lr-schedule", "constant", "--warmup-steps", "0",   "--dtype",      "fp32"};
    for (const auto& [name, value] : expected["flags"].items())
        result = result + Words{"--" + name, value.is_string() ? value.get<std::string>() : value.dump()};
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
    const WeightMap initial = read_weights(folder / "model"), trained = read_weights(results / "expected.safetensors");
    WeightMap model = read_weights(out / "model");
    REQUIRE(model.size() == initial.size());
    const bool has_adapter = expected["flags"].contains("lora-rank");
    WeightMap actual = has_adapter ? take_adapter(out, initial, model) : WeightMap();
    for (const auto& entry : model) {
        if (trained.contains(entry.first)) {
            actual.insert(entry);
        } else {
            CHECK_MESSAGE((expected.contains("base") && entry.second.values == initial.at(entry.first).values),
                          entry.first, " must keep its bits");
        }
    }
    check_weights(has_adapter ? read_weights(results / "initial.safetensors") : initial, trained, actual,
                  tolerance.update, bf16);
}

void ReferenceCase::check_fp8_run(const fs::path& out) const {
    const std::vector<Json> steps = read_lines(out / "metrics.jsonl");
    CHECK(steps.size() >= 2);
    for (size_t i = 0; i < steps.size(); i++)
        CHECK(std::abs(steps[i]["loss"].get<double>() / expected["steps"].at(i)["loss"].get<double>() - 1) <= 0.03);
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
