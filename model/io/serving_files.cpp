#include "model/io/serving_files.h"

#include "core/json.h"
#include "data/files/feature_records.h"
#include "model/config/families.h"

namespace titanite {
namespace {

constexpr const char* context_key = "max_position_embeddings";

// A file that `change` leaves as it is keeps its bytes, or stays absent.
template <class Change>
void edit_json(ModelFiles& files, const char* name, const Change& change) {
    const Json before = files.contains(name) ? Json::parse(files[name], nullptr, false) : Json::object();
    if (!before.is_object()) return;
    Json after = before;
    change(after);
    if (after != before) files[name] = after.dump(2) + "\n";
}

Json& text_part(Json& config) { return config.contains("text_config") ? config["text_config"] : config; }

// Programs differ in where they look first, so the template is left in one place only.
void replace_chat_template(ModelFiles& files, const std::string& text) {
    files["chat_template.jinja"] = text;
    std::erase_if(files, [](const auto& file) {
        return file.first == "chat_template.json" || file.first.parent_path() == "additional_chat_templates";
    });
    for (const char* name : {"tokenizer_config.json", "processor_config.json"})
        edit_json(files, name, [](Json& settings) { settings.erase("chat_template"); });
}

// A base model stops only at the end of a document. Without this file, transformers goes by config.json's tokens.
void add_stop_tokens(ModelFiles& files, std::vector<int32_t> stops, const std::vector<int32_t>& wanted) {
    const size_t known = stops.size();
    for (const int32_t token : wanted) {
        if (std::find(stops.begin(), stops.end(), token) == stops.end()) stops.push_back(token);
    }
    if (stops.size() == known) return;
    Json config = Json::parse(files.at("config.json"));
    edit_json(files, "generation_config.json", [&](Json& generation) {
        for (const char* key : {"bos_token_id", "pad_token_id"}) {
            if (!generation.contains(key) && text_part(config)[key].is_number())
                generation[key] = text_part(config)[key];
        }
        generation["eos_token_id"] = stops;
    });
}

// transformers 5 goes by the key at the top, but transformers 4 and vLLM by the one in text_config.
void agree_on_tying(ModelFiles& files, bool tied) {
    edit_json(files, "config.json", [&](Json& config) {
        const Json usual = find_family(config["model_type"].get<std::string>())->defaults.tied;
        for (Json* part : {&config, &text_part(config)}) {
            if ((part->value("tie_word_embeddings", usual) == true) != tied) (*part)["tie_word_embeddings"] = tied;
        }
    });
}

}  // namespace

ModelFiles files_for_serving(const fs::path& folder, const ModelConfig& config, const Encoder& encoder) {
    const EncoderOptions& options = encoder.options();
    ModelFiles files = read_model_files(folder);
    if (options.features) {
        if (auto numbering = options.features->criteo.text()) files[CriteoNumbering::file_name] = std::move(*numbering);
        return files;
    }
    if (encoder.replaced_template()) replace_chat_template(files, *encoder.replaced_template());
    add_stop_tokens(files, config.end_tokens, encoder.stop_tokens());
    agree_on_tying(files, config.decoder.tied);
    if (encoder.videos()) encoder.videos()->save(files);
    KeptFlags{options.chat_format, options.video.nested_markers ? "" : "flat", options.video.fps,
              options.template_variables.empty() ? "{}" : json_line(options.template_variables)}
        .write(files);
    return files;
}

int64_t context_length(const std::string& config_file) {
    Json config = Json::parse(config_file);
    if (const Json& stated = text_part(config)[context_key]; stated.is_number()) return stated.get<int64_t>();
    const Family* family = find_family(config["model_type"].get<std::string>());
    return family != nullptr ? family->defaults.context : INT64_MAX;  // a recommender has no such limit
}

// No kind of RoPE that titanite trains depends on this length, so raising it changes no result.
void extend_context(ModelFiles& files, int64_t tokens) {
    if (tokens <= context_length(files.at("config.json"))) return;
    edit_json(files, "config.json", [&](Json& config) { text_part(config)[context_key] = tokens; });
    edit_json(files, "tokenizer_config.json", [&](Json& settings) {
        const Json limit = settings.value("model_max_length", Json());
        if (limit.is_number() && limit < tokens) settings["model_max_length"] = tokens;
    });
}

}  // namespace titanite
