// PEFT's adapter_config.json, as far as it decides what a LoRA adapter computes.
#pragma once

#include "core/json.h"
#include "model/config/tuning.h"

namespace titanite {

class PeftConfig {
public:
    // Refuses by name every option that is not implemented.
    explicit PeftConfig(const fs::path& folder);

    const JsonConfig& settings() const { return settings_; }
    LoraSize usual() const;
    LoraSize size_of(const std::string& target) const;  // a module's or a parameter's name, by the patterns
    bool rules_out(const std::string& module) const;    // by a list of target_modules, exclude_modules or layers
    bool saves(const std::string& tensor) const;        // it lies in one of modules_to_save

private:
    std::optional<double> pattern_value(const char* patterns, const std::string& target) const;

    JsonConfig settings_;
};

}  // namespace titanite
