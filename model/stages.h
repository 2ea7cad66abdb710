// Cutting a model into a pipeline's chunks, so that the stages have about equal work.
#pragma once

#include "model/config/config.h"
#include "parallel/layout.h"

namespace titanite {

// The ViT's multiply-adds for one patch of an image that has so many.
double patch_cost(const VisionConfig& config, int64_t patches);

// How many decoder layers each chunk has. The first may share its ranks with the vision tower, and the last has the
// head, so those two may have none.
std::vector<int64_t> layers_in_chunks(const ModelConfig& config, const Layout& layout);

}  // namespace titanite
