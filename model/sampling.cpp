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
    const auto likelier = [&](int32_t a, int32_t b) { return logits[a] > logits[b]; };
    if (top_k > 0 && top_k < std::ssize(tokens)) {
        std::partial_sort(tokens.begin(), tokens.begin() + top_k, tokens.end(), likelier);
        tokens.resize(top_k);
    }
    const float top = std::ranges::max(logits);
    const auto weight = [&](int32_t token) { return std::exp((logits[token] - top) / temperature); };
    double total = 0;
    for (const int32_t token : tokens) total += weight(token);

    // A few tokens have nearly all the probability, so they are sorted only as far as is needed.
    std::vector<double> cumulative;
    const double needed = (top_p < 1 ? top_p : uniform) * total;
    while (cumulative.size() < tokens.size() && (cumulative.empty() || cumulative.back() <= needed)) {
        const size_t sorted = cumulative.size(), end = std::min(tokens.size(), 16 * sorted + 64);
        std::partial_sort(tokens.begin() + sorted, tokens.begin() + end, tokens.end(), likelier);
        for (size_t i = sorted; i < end; i++) cumulative.push_back((i > 0 ? cumulative.back() : 0) + weight(tokens[i]));
    }
    const auto last = std::lower_bound(cumulative.begin(), cumulative.end() - 1, top_p * total);
    return tokens[std::upper_bound(cumulative.begin(), last, uniform * (top_p < 1 ? *last : total)) -
                  cumulative.begin()];
}

}  // namespace titanite
