// Runs one sequence through the training layers a piece at a time, keeping what each layer needs of the past:
// attention's keys and values, or a delta net's state.
#pragma once

#include "data/sample.h"
#include "model/micro_batch.h"
#include "model/model.h"

namespace titanite {

class Generator {
public:
    // `capacity` is the most tokens that the sequence will have.
    Generator(Model& model, int64_t capacity);

    // Appends the prompt, or one more token, and returns the logits of the token after.
    std::vector<float> next_logits(Sample tokens);

private:
    Model& model_;
    GenerationCache cache_;
    int32_t next_position_ = 0;  // behind the cache's length, since an image takes fewer positions than tokens
};

}  // namespace titanite
