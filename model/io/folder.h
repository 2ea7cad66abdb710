// Hugging Face folders: finding one, and reading what it holds beside its weights.
#pragma once

#include <map>
#include <string>

#include "core/files.h"

namespace titanite {

// `name` is a folder, or a hub name such as Qwen/Qwen3-0.6B that is in the local hub cache. Nothing is downloaded.
fs::path find_model_folder(const std::string& name);

// The config, tokenizer, templates, processors, licence and so on, by relative path.
using ModelFiles = std::map<fs::path, std::string>;
ModelFiles read_model_files(const fs::path& folder);

// --chat-format is kept with a trained model, in a file of titanite's own, and is its default from then on.
void remember_chat_format(ModelFiles& files, const std::string& name);
std::string remembered_chat_format(const fs::path& folder);  // empty if there is none

}  // namespace titanite
