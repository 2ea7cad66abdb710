// The softmax of one token's router logits, which the router and its balancing loss share.
#pragma once

#include <algorithm>

#include "kernels/cpu/math.h"

namespace titanite::cpu {

inline void softmax(float* p, const float* logits, int64_t count) {
    const float top = *std::max_element(logits, logits + count);
    for (int64_t e = 0; e < count; e++) p[e] = fast_exp(logits[e] - top);
    const float total = sum(count, [=](int64_t e) { return p[e]; });
    for (int64_t e = 0; e < count; e++) p[e] /= total;
}

}  // namespace titanite::cpu
