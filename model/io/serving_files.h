// The files that are saved beside the weights, brought into line with how the model was trained, so that other programs
// run it in the same way.
#pragma once

#include "data/chat/encoder.h"
#include "model/config/config.h"
#include "model/io/folder.h"

namespace titanite {

// Those of `folder`, with the encoder's chat template, tokens that end an answer, and video settings.
ModelFiles files_for_serving(const fs::path& folder, const ModelConfig& config, const Encoder& encoder);

// The longest sequence that servers will accept, by a config.json's text.
int64_t context_length(const std::string& config_file);
void extend_context(ModelFiles& files, int64_t tokens);

}  // namespace titanite
