// The order in which a run meets its samples: one pass over the data after another, each shuffled anew.
#pragma once

#include <numeric>
#include <optional>
#include <vector>

#include "core/random.h"

namespace titanite {

class SampleOrder {
public:
    // Without a seed, every pass is in file order.
    SampleOrder(int64_t samples, std::optional<uint64_t> seed) : samples_(samples), seed_(seed) {}

    // The sample at a place in the run. Quick as long as places come in order.
    int64_t at(int64_t place) {
        if (!seed_) return place % samples_;
        if (epoch_ != place / samples_) shuffle(place / samples_);
        return permutation_[place % samples_];
    }

private:
    // Fisher and Yates's shuffle, spelt out because std::shuffle differs between standard libraries.
    void shuffle(int64_t epoch) {
        epoch_ = epoch;
        permutation_.resize(samples_);
        std::iota(permutation_.begin(), permutation_.end(), 0);
        const Random random(Random(*seed_, "shuffle").bits(epoch), "epoch");
        for (int64_t i = samples_ - 1; i > 0; i--) std::swap(permutation_[i], permutation_[random.bits(i) % (i + 1)]);
    }

    int64_t samples_;
    std::optional<uint64_t> seed_;
    int64_t epoch_ = -1;
    std::vector<int64_t> permutation_;
};

}  // namespace titanite
