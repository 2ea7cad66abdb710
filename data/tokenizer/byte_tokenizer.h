// The tokenizer of a new model: one token a byte, Qwen3-VL's markers, and a chat template that renders as Qwen3-VL's.
#pragma once

#include "core/files.h"

namespace titanite {

// Writes tokenizer.json, tokenizer_config.json and chat_template.jinja into a folder that exists.
void write_byte_tokenizer(const fs::path& folder);

// Writes the template alone, as chat_template.jinja.
void write_vision_chat_template(const fs::path& folder);

}  // namespace titanite
