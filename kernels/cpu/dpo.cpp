// One number for each label is too little work to share among threads.
#include "kernels/dpo.h"

#include <algorithm>
#include <cmath>

namespace titanite {

void DpoWeights::cpu() const {
    for (int64_t pair = 0; pair < reference.rows(); pair++) {
        const int32_t* bounds = offsets.data<int32_t>() + 2 * pair;
        const auto gain = [&](int side) {
            double sum = -reference.row<float>(pair)[side];
            for (int32_t label = bounds[side]; label < bounds[side + 1]; label++) sum -= scores.row<float>(label)[0];
            return sum;
        };
        const auto weight = static_cast<float>(beta / (1 + std::exp(beta * (gain(0) - gain(1)))));
        std::fill(weights.data<float>() + bounds[0], weights.data<float>() + bounds[1], weight);
        std::fill(weights.data<float>() + bounds[1], weights.data<float>() + bounds[2], -weight);
    }
}

}  // namespace titanite
