#include "commands/setup/data_flags.h"

#include <algorithm>
#include <charconv>

#include "core/text.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

std::pair<std::string, std::string> split_assignment(const std::string& word, const char* flag, const char* example) {
    const size_t sign = word.find('=');
    if (sign == word.npos || sign == 0) throw InputError("{} {}: write it as in {}", flag, excerpt(word), example);
    return {word.substr(0, sign), word.substr(sign + 1)};
}

}  // namespace

std::vector<std::pair<std::string, std::string>> parse_columns(const std::vector<std::string>& words,
                                                               bool of_features) {
    std::vector<std::pair<std::string, std::string>> columns;
    for (const std::string& word : words) {
        auto entry = split_assignment(word, "--columns", "instruction=question");
        const std::string& key = entry.first;
        if (of_features && key != "label" && key != "dense" && key != "sparse")
            throw InputError("--columns {}: a recommender's keys are label, dense and sparse", excerpt(word));
        if (!of_features && !entry.second.empty() && !is_record_key(key)) {
            throw InputError(
                "--columns {}: a record has no key {}. The key comes first, such as messages, instruction, output, "
                "prompt, completion, text, system or images; and then your column",
                excerpt(word), excerpt(key));
        }
        if (std::ranges::any_of(columns, [&](const auto& other) { return other.first == key; }))
            throw InputError("--columns gives {} twice", excerpt(key));
        columns.push_back(std::move(entry));
    }
    return columns;
}

Json parse_template_variables(const std::vector<std::string>& words) {
    Json variables = Json::object();
    for (const std::string& word : words) {
        const auto [key, value] = split_assignment(word, "--template-var", "enable_thinking=false");
        if (key == "messages" || key == "add_generation_prompt")
            throw InputError("--template-var {}: titanite sets that one", key);
        // Python's spelling would be a string, and so true.
        if (value == "False" || value == "True" || value == "None") {
            throw InputError(R"(--template-var {0}={1}: write {2} or, for the word itself, '{0}="{1}"')", key, value,
                             value == "None" ? "null" : lower_case(value));
        }
        variables[key] = Json::accept(value) ? parse_json(value) : Json(value);
    }
    return variables;
}

std::vector<double> parse_data_weights(const std::vector<std::string>& words, size_t entries) {
    std::vector<double> weights;
    for (const std::string_view word : words) {
        double& weight = weights.emplace_back();
        const auto [end, error] = std::from_chars(word.begin(), word.end(), weight);
        if (error != std::errc() || end != word.end() || !(weight >= 0 && weight <= 1e15))
            throw InputError("--data-weights must be numbers from 0 up, with spaces between, not {}", excerpt(word));
    }
    if (!weights.empty() && weights.size() != entries) {
        throw InputError("--data-weights has {}, and --data has {}; give one for each. A folder counts as one",
                         count_of(std::ssize(weights), "number"), entries);
    }
    if (!weights.empty() && std::ranges::max(weights) == 0) throw InputError("--data-weights are all 0");
    return weights;
}

}  // namespace titanite
