#include "data/tokenizer/tokenizer_files.h"

#include <charconv>

#include "core/json.h"
#include "data/files/json_text.h"
#include "data/tokenizer/tokenizer_json.h"
#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view qwen_pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                          R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
// Qwen3.5's keeps a combining mark with its letter.
constexpr std::string_view qwen3_5_pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
                                             R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse(const JsonConfig& settings, const std::string& key) {
    const Json value = settings.json().value(key, Json());
    throw InputError(
        "{} is {}, which is not implemented. titanite reads byte-level BPE tokenizers, as Qwen, Llama 3 and GPT-2 "
        "have, and not SentencePiece ones",
        settings.place(key),
        value.is_string() ? excerpt(value.get<std::string>()) : value.dump(-1, ' ', true).substr(0, 80));
}

// For the errors of code that does not know which file it is reading.
template <class Action>
auto at_place(const std::string& place, const Action& action) {
    try {
        return action();
    } catch (const InputError& error) {
        throw InputError("{}: {}", place, error.what());
    }
}

std::vector<JsonConfig> objects_in(const JsonConfig& settings, const std::string& key) {
    std::vector<JsonConfig> objects;
    if (!settings.has(key)) return objects;
    for (const Json& item : settings.json()[key]) {
        if (!item.is_object()) throw InputError("{} must hold objects", settings.place(key));
        objects.emplace_back(item, fmt::format("{}[{}].", settings.place(key), objects.size()));
    }
    return objects;
}

// A stage of the tokenizer is nothing, one step, or a "Sequence" that lists its steps under `list_key`.
std::vector<JsonConfig> steps_of(const JsonConfig& file, const std::string& stage, const std::string& list_key) {
    if (!file.has(stage)) return {};
    const JsonConfig step = file.child(stage);
    return step.get<std::string>("type") == "Sequence" ? objects_in(step, list_key) : std::vector{step};
}

// --- The vocabulary

Bpe::Options read_bpe_options(const JsonConfig& model) {
    if (model.get<std::string>("type", "BPE") != "BPE") refuse(model, "type");
    if (model.get("byte_fallback", false)) refuse(model, "byte_fallback");
    if (model.get("dropout", 0.0) != 0) refuse(model, "dropout");
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
        if (!model.get<std::string>(affix, "").empty()) refuse(model, affix);
    }
    Bpe::Options options{.ignore_merges = model.get("ignore_merges", false),
                         .fuse_unknown = model.get("fuse_unk", false)};
    if (model.has("unk_token")) options.unknown = model.get<std::string>("unk_token");
    return options;
}

// --- Normalising and splitting

WordPattern read_split(const JsonConfig& step) {
    if (step.get<std::string>("behavior") != "Isolated") refuse(step, "behavior");
    if (step.get("invert", false)) refuse(step, "invert");
    if (!step.child("pattern").has("Regex")) refuse(step, "pattern");
    const auto pattern = step.child("pattern").get<std::string>("Regex");
    return at_place(step.place("pattern"), [&] { return WordPattern(pattern); });
}

TextSteps read_text_steps(const JsonConfig& file) {
    TextSteps steps;
    for (const JsonConfig& step : steps_of(file, "normalizer", "normalizers")) {
        if (step.get<std::string>("type") != "NFC") refuse(step, "type");
        steps.nfc = true;
    }
    bool in_bytes = false;
    for (const JsonConfig& step : steps_of(file, "pre_tokenizer", "pretokenizers")) {
        const auto type = step.get<std::string>("type");
        if (in_bytes) refuse(step, "type");
        if (type == "Split") {
            steps.patterns.push_back(read_split(step));
        } else if (type == "Digits") {
            steps.patterns.emplace_back(step.get("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
        } else if (type == "ByteLevel") {
            in_bytes = true;
            steps.prefix_space = step.get("add_prefix_space", true);
            if (step.get("use_regex", true)) steps.last_pattern.emplace(gpt2_pattern);
        } else {
            refuse(step, "type");
        }
    }
    if (!in_bytes) refuse(file, "pre_tokenizer");
    return steps;
}

// transformers goes by the model's type where no class is named, and for Qwen2 whatever is.
std::string class_of(const JsonConfig& config, const fs::path& folder) {
    const std::string type =
        fs::exists(folder / "config.json") ? JsonConfig(folder / "config.json").get<std::string>("model_type", "") : "";
    if (type != "qwen2" && (config.has("tokenizer_class") || !type.starts_with("qwen")))
        return config.get<std::string>("tokenizer_class", "");
    return type.starts_with("qwen3_5") ? "Qwen3_5Tokenizer" : "Qwen2Tokenizer";
}

// For some of its classes, transformers keeps only the vocabulary of tokenizer.json and supplies the steps itself.
// SmolLM2 is one such: its file splits off digits first, and transformers does not.
std::optional<TextSteps> steps_of_class(const JsonConfig& config, const std::string& name) {
    const bool prefix_space = config.get("add_prefix_space", false);
    if (name.starts_with("Qwen2Tokenizer")) return TextSteps{true, {WordPattern(qwen_pattern)}, prefix_space, {}};
    if (name.starts_with("Qwen3_5Tokenizer")) return TextSteps{true, {WordPattern(qwen3_5_pattern)}, prefix_space, {}};
    if (name.starts_with("GPT2Tokenizer")) return TextSteps{false, {}, prefix_space, WordPattern(gpt2_pattern)};
    return std::nullopt;
}

void read_framing(const JsonConfig& file, TokenizerParts& parts) {
    for (const JsonConfig& step : steps_of(file, "post_processor", "processors")) {
        const auto type = step.get<std::string>("type");
        if (type == "ByteLevel") continue;  // it only adjusts offsets
        if (type != "TemplateProcessing") refuse(step, "type");
        std::vector<int32_t>* side = &parts.before_document;
        for (const JsonConfig& item : objects_in(step, "single")) {
            if (item.has("Sequence")) {
                side = &parts.after_document;
                continue;
            }
            const JsonConfig token =
                step.child("special_tokens").child(item.child("SpecialToken").get<std::string>("id"));
            for (const int64_t id : token.get<std::vector<int64_t>>("ids")) {
                if (id < 0 || id >= parts.size()) throw InputError("{}: no token has id {}", token.place("ids"), id);
                side->push_back(static_cast<int32_t>(id));
            }
        }
    }
}

// --- Added tokens

AddedToken read_added_token(const JsonConfig& entry) {
    const bool special = entry.get("special", false);
    return {.content = entry.get<std::string>("content"),
            .special = special,
            .normalized = entry.get("normalized", !special),
            .single_word = entry.get("single_word", false),
            .lstrip = entry.get("lstrip", false),
            .rstrip = entry.get("rstrip", false)};
}

// As in transformers, a new token gets the next id, whichever its entry states.
void add_token(AddedToken token, TokenizerParts& parts) {
    if (token.content.empty()) return;
    token.id = parts.find(token.content).value_or(parts.size());
    parts.added_ids[token.content] = token.id;
    parts.added[token.id] = token;
}

void add_tokens_by_id(const JsonConfig& decoder, TokenizerParts& parts) {
    std::map<int64_t, AddedToken> by_id;
    for (const auto& entry : decoder.json().items()) {
        const std::string& key = entry.key();
        int64_t id = 0;
        if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
            throw InputError("{} is not an id", decoder.place(excerpt(key)));
        }
        by_id[id] = read_added_token(decoder.child(key));
    }
    for (const auto& entry : by_id) add_token(entry.second, parts);
}

// `name` is the token's text, or an object with its flags. A token that was added already stays as it is.
std::optional<int32_t> add_special_token(const Json& name, const std::string& place, TokenizerParts& parts) {
    if (name.is_null()) return std::nullopt;
    Json entry = name.is_object() ? name : Json{{"content", name}};
    entry["special"] = true;
    const AddedToken token = read_added_token(JsonConfig(entry, place + "."));
    if (!parts.added_ids.contains(token.content)) add_token(token, parts);
    return parts.find(token.content);
}

void add_special_tokens(const JsonConfig& config, TokenizerParts& parts) {
    const auto add_named = [&](const std::string& key) {
        const std::optional<int32_t> id = add_special_token(config.json().value(key, Json()), config.place(key), parts);
        if (id) parts.named[key] = *id;
        return id;
    };
    parts.bos = add_named("bos_token");
    parts.eos = config.has("eos_token") ? add_named("eos_token") : parts.find("<|endoftext|>");
    if (parts.eos) parts.named["eos_token"] = *parts.eos;
    for (const char* key : {"unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) add_named(key);
    for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
        for (const Json& name : config.json().value(key, Json())) add_special_token(name, config.place(key), parts);
    }
    for (const auto& [id, token] : parts.added) {
        if (token.special && config.get("split_special_tokens", false)) parts.split.push_back(id);
    }
}

void fill_finders(TokenizerParts& parts) {
    for (const auto& entry : parts.added) {
        AddedToken token = entry.second;
        if (token.normalized && parts.steps.nfc) token.content = to_nfc(token.content);
        (token.normalized ? parts.after_normalising : parts.before_normalising).add(token);
    }
}

JsonConfig read_config(const fs::path& folder) {
    const fs::path path = folder / "tokenizer_config.json";
    Json config = fs::exists(path) ? read_json(path) : Json::object();
    const fs::path older = folder / "special_tokens_map.json";
    if (!config.contains("added_tokens_decoder") && fs::exists(older)) config.update(read_json(older));
    return {config, path.string() + ": "};
}

}  // namespace

std::optional<int32_t> TokenizerParts::find(std::string_view token) const {
    const auto found = added_ids.find(token);
    return found != added_ids.end() ? found->second : bpe.find(token);
}

int64_t TokenizerParts::size() const {
    return std::max<int64_t>(bpe.size(), added.empty() ? 0 : added.rbegin()->first + 1);
}

TokenizerParts read_tokenizer(const fs::path& model_folder) {
    const std::string path = model_folder / "tokenizer.json";
    if (!fs::exists(path)) {
        throw InputError(
            "{} is missing. Copy it from the model's source, or write it with transformers: "
            "AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)",
            path);
    }
    const std::string text = read_file(path);
    TokenizerJson json = at_place(path, [&] { return parse_tokenizer_json(text); });
    const JsonConfig file(std::move(json.rest), path + ": ");
    const JsonConfig config = read_config(model_folder);

    const Bpe::Options file_options = read_bpe_options(file.child("model"));
    const TextSteps file_steps = read_text_steps(file);
    const std::optional<TextSteps> class_steps = steps_of_class(config, class_of(config, model_folder));
    TokenizerParts parts = at_place(path, [&] {
        Bpe bpe(std::move(json.vocabulary), json.merges, class_steps ? Bpe::Options{} : file_options);
        return TokenizerParts{std::move(bpe), class_steps.value_or(file_steps)};
    });

    const bool config_lists_tokens = config.has("added_tokens_decoder");
    if (!(class_steps && config_lists_tokens)) {
        for (const JsonConfig& entry : objects_in(file, "added_tokens")) add_token(read_added_token(entry), parts);
    }
    if (config_lists_tokens) add_tokens_by_id(config.child("added_tokens_decoder"), parts);
    add_special_tokens(config, parts);
    fill_finders(parts);
    read_framing(file, parts);
    return parts;
}

}  // namespace titanite
