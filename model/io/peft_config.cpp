#include "model/io/peft_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

namespace titanite {
namespace {

constexpr int64_t largest_lora_rank = 1 << 16;

// These choose the modules, which the tensors show, or matter only to PEFT's own training and bookkeeping.
const std::set<std::string> harmless_keys{"alpha_pattern",
                                          "auto_mapping",
                                          "base_model_name_or_path",
                                          "bias",
                                          "astra_config",
                                          "corda_config",
                                          "ensure_weight_tying",
                                          "eva_config",
                                          "exclude_modules",
                                          "fan_in_fan_out",
                                          "inference_mode",
                                          "init_lora_weights",
                                          "layers_pattern",
                                          "layers_to_transform",
                                          "loftq_config",
                                          "lora_alpha",
                                          "lora_dropout",
                                          "lora_ga_config",
                                          "megatron_core",
                                          "modules_to_save",
                                          "modules_to_tie",
                                          "peft_type",
                                          "peft_version",
                                          "qalora_group_size",
                                          "r",
                                          "rank_pattern",
                                          "revision",
                                          "runtime_config",
                                          "target_modules",
                                          "target_modules_to_tie",
                                          "target_parameters",
                                          "task_type",
                                          "use_rslora"};

fs::path adapter_config_in(const fs::path& folder) {
    std::error_code unreadable;
    if (fs::exists(folder / "adapter_config.json", unreadable)) return folder / "adapter_config.json";
    if (fs::exists(folder / "adapter/adapter_config.json", unreadable))
        throw InputError("--adapter {}: this is a run; give its adapter, {}", folder.string(),
                         (folder / "adapter").string());
    throw InputError("--adapter {}: there is no adapter_config.json here", folder.string());
}

// A pattern is a regular expression for the end of a name, from a dot on.
bool ends_like(const std::string& name, const std::string& pattern, const std::string& place) {
    const std::string source = "(.*\\.)?(" + pattern + ")$";
    int error = 0;
    size_t offset = 0;
    const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code(
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), PCRE2_ANCHORED, &error, &offset,
                      nullptr),
        pcre2_code_free);
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                    pcre2_match_data_free);
    const int result =
        pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0, match.get(), nullptr);
    if (result < PCRE2_ERROR_NOMATCH)
        throw InputError("{}: \"{:.200}\" is not a usable regular expression", place, pattern);
    return result >= 0;
}

}  // namespace

// Every variant of LoRA is off by default, so one that PEFT adds later is refused too.
PeftConfig::PeftConfig(const fs::path& folder) : settings_(adapter_config_in(folder)) {
    settings_.allow_only("peft_type", {"LORA"});
    settings_.allow_only("bias", {"none"});
    // The others change the model's own weights before training.
    settings_.allow_only("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
    for (const auto& option : settings_.json().items()) {
        if (harmless_keys.contains(option.key()) || option.value().empty() || option.value() == false) continue;
        throw InputError("{} is {:.80}, which titanite cannot apply", settings_.place(option.key()),
                         option.value().dump());
    }
    const Json saved = settings_.json().value("modules_to_save", Json());
    if (!saved.is_null() && !(saved.is_array() && std::ranges::all_of(saved, &Json::is_string)))
        throw InputError("{} must be a list of names", settings_.place("modules_to_save"));
}

LoraSize PeftConfig::usual() const {
    return {settings_.count("r", largest_lora_rank, 8), settings_.positive("lora_alpha", 8)};
}

// The first that matches counts.
std::optional<double> PeftConfig::pattern_value(const char* patterns, const std::string& target) const {
    if (!settings_.has(patterns)) return std::nullopt;
    const JsonConfig values = settings_.child(patterns);
    for (const auto& entry : values.json().items()) {
        if (ends_like(target, entry.key(), settings_.place(patterns))) return values.positive(entry.key());
    }
    return std::nullopt;
}

LoraSize PeftConfig::size_of(const std::string& target) const {
    const double rank = pattern_value("rank_pattern", target).value_or(usual().rank);
    return {static_cast<int64_t>(std::clamp<double>(rank, 1, largest_lora_rank)),
            pattern_value("alpha_pattern", target).value_or(usual().alpha)};
}

bool PeftConfig::rules_out(const std::string& module) const {
    const auto option = [&](const char* key) { return settings_.json().value(key, Json()); };
    const auto names_it = [&](const Json& name) {
        return name.is_string() && ("." + module).ends_with("." + name.get<std::string>());
    };
    const Json targets = option("target_modules"), excluded = option("exclude_modules"),
               layers = option("layers_to_transform");
    if (excluded.is_array() && std::ranges::any_of(excluded, names_it)) return true;
    if (!targets.is_array() || std::ranges::count(targets, Json(module)) > 0) return false;
    const auto holds_it = [&](const Json& layer) { return module.find("." + layer.dump() + ".") != module.npos; };
    return std::ranges::none_of(targets, names_it) || (!layers.empty() && std::ranges::none_of(layers, holds_it));
}

bool PeftConfig::saves(const std::string& tensor) const {
    return std::ranges::any_of(settings_.json().value("modules_to_save", Json()), [&](const Json& module) {
        return ("." + tensor).find("." + module.get<std::string>() + ".") != std::string::npos;
    });
}

}  // namespace titanite
