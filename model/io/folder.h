// Hugging Face folders: finding one, and reading what it holds beside its weights.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/files.h"

namespace titanite {

// `name` is a folder, or a hub name such as Qwen/Qwen3-0.6B that is in the local hub cache. Nothing is downloaded.
fs::path find_model_folder(const std::string& name);

// The config, tokenizer, templates, processors, licence and so on, by relative path.
using ModelFiles = std::map<fs::path, std::string>;
ModelFiles read_model_files(const fs::path& folder);

// Flags that are kept with a trained model, in a file of titanite's own, and are its defaults from then on.
struct KeptFlags {
    std::string chat_format;
    std::string video_markers;
    std::optional<double> video_fps;        // other programs have no setting for the rate of a list of frames
    std::string template_variables = "{}";  // as JSON

    static KeptFlags read(const fs::path& folder);
    void write(ModelFiles& files) const;
};

}  // namespace titanite
