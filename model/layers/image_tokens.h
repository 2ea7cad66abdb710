// How the vision tower's features enter the decoder, at the embedding and again through DeepStack.
#pragma once

#include "model/layers/gather.h"
#include "model/micro_batch.h"
#include "parallel/block.h"

namespace titanite {

inline void add_at_image_tokens(const Pass& pass, const Tensor& x, const Tensor& features) {
    pass.run(AddToRows{x, features, pass.batch.image_rows});
}

// The features' gradient. Each was added to one row, so it gets that row's gradient.
inline Tensor take_image_tokens(const Pass& pass, const Tensor& dx) {
    return gather_rows(pass, dx, pass.batch.image_rows);
}

}  // namespace titanite
