// Ready-made architectures: the published sizes, and some tiny ones to learn with.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/files.h"

namespace titanite {

class Tokenizer;

std::vector<std::string> preset_names();
bool is_preset(const std::string& name);

// Writes config.json, generation_config.json and, for a vision model, the image settings.
// The special tokens' ids come from the tokenizer, and the vocabulary is large enough for it.
void write_preset(const std::string& name, const Tokenizer& tokenizer, const fs::path& folder);

// A temporary folder that holds a preset with the byte tokenizer, for commands that take a preset's name.
class PresetFolder {
public:
    explicit PresetFolder(const std::string& name);

    const fs::path& path() const { return *path_; }

private:
    std::shared_ptr<const fs::path> path_;  // whose last owner removes the folder
};

}  // namespace titanite
