// Cutting a model into a pipeline's chunks, so that the stages have about equal work.
#pragma once

#include "model/config.h"
#include "parallel/layout.h"

namespace titanite {

// How many decoder layers each chunk has. The first also has the vision tower and the embedding, and the last the head,
// so those two may have none.
std::vector<int64_t> layers_in_chunks(const ModelConfig& config, const Pipeline& pipeline);

}  // namespace titanite
