// What a recommender is given of a sample, or of several that lie end to end.
#pragma once

#include <cstdint>
#include <vector>

namespace titanite {

struct Features {
    std::vector<float> labels;     // 0 or 1 for each sample
    std::vector<float> dense;      // the model's dense_features for each
    std::vector<int32_t> lengths;  // for each sample, of its bag for each table
    std::vector<int64_t> ids;      // those bags' rows

    bool empty() const { return labels.empty(); }
    bool operator==(const Features&) const = default;
};

}  // namespace titanite
