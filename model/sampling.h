// Picks the next token from its logits.
#pragma once

#include <cstdint>
#include <vector>

namespace titanite {

struct Sampling {
    double temperature = 0;  // 0: always the likeliest
    int64_t top_k = 0;       // 0: no limit
    double top_p = 1;        // keep the fewest likeliest tokens that have this much of the probability

    // `uniform` is a random number in [0, 1).
    int32_t pick(const std::vector<float>& logits, double uniform) const;
};

}  // namespace titanite
