#include "model/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"

namespace titanite {

int32_t Sampling::pick(const std::vector<float>& logits, double uniform) const {
    if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) {
        throw RunError("the model's output is not finite, so its weights are damaged or have diverged");
    }
    if (temperature == 0) return static_cast<int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin());

    std::vector<int32_t> tokens(logits.size());
    std::iota(tokens.begin(), tokens.end(), 0);
    const int64_t kept = top_k > 0 ? std::min(top_k, std::ssize(tokens)) : std::ssize(tokens);
    std::partial_sort(tokens.begin(), tokens.begin() + kept, tokens.end(),
                      [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });

    std::vector<double> cumulative(kept);
    for (int64_t i = 0; i < kept; i++) {
        cumulative[i] =
            (i > 0 ? cumulative[i - 1] : 0) + std::exp((logits[tokens[i]] - logits[tokens[0]]) / temperature);
    }
    const auto last = std::lower_bound(cumulative.begin(), cumulative.end(), top_p * cumulative.back());
    return tokens[std::upper_bound(cumulative.begin(), last, uniform * *last) - cumulative.begin()];
}

}  // namespace titanite
