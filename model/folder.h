// Hugging Face folders: finding one, and copying what it holds beside its weights.
#pragma once

#include <string>

#include "core/files.h"

namespace titanite {

// `name` is a folder, or a hub name such as Qwen/Qwen3-0.6B that is in the local hub cache. Nothing is downloaded.
fs::path find_model_folder(const std::string& name);

// The config, tokenizer, templates, processors, licence and so on.
void copy_model_files(const fs::path& from, const fs::path& to);

}  // namespace titanite
