// The order in which a run meets its samples: one pass over the data after another, each shuffled anew.
// With --data-weights, each part of the data makes passes of its own, and the parts take turns.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "core/random.h"

namespace titanite {

class Passes {
public:
    // Without a seed, every pass is in file order.
    Passes(int64_t samples, std::optional<uint64_t> seed) : samples_(samples), seed_(seed) {}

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

// Consecutive samples, and how often they come up.
struct DataPart {
    int64_t samples = 0;
    double share = 1;  // the parts' add up to 1
};

class SampleOrder {
public:
    SampleOrder(const std::vector<DataPart>& parts, std::optional<uint64_t> seed) {
        int64_t first = 0;
        for (const DataPart& part : parts) {
            const auto own_seed = seed && first > 0 ? std::optional(Random(*seed, "part").bits(first)) : seed;
            parts_.push_back({Passes(part.samples, own_seed), first, part.share});
            first += part.samples;
            const double places = std::ceil(static_cast<double>(part.samples + std::ssize(parts) - 1) / part.share);
            first_pass_ = std::max(first_pass_, static_cast<int64_t>(std::min(places, 1e18)));
        }
    }

    // The sample at a place in the run. Quick as long as places come in order.
    int64_t at(int64_t place) {
        if (parts_.size() == 1) return parts_[0].passes.at(place);
        if (place < turns_ - 1) {
            turns_ = 0;
            for (Part& part : parts_) part.taken = 0;
        }
        while (turns_ <= place) take_turn();
        Part& part = parts_[latest_];
        return part.first + part.passes.at(part.taken - 1);
    }

    int64_t first_pass() const { return first_pass_; }  // the places by which every sample has come up

private:
    struct Part {
        Passes passes;
        int64_t first;
        double share;
        int64_t taken = 0;
    };

    // As in Megatron, the turn goes to the part that is furthest behind its share, so even one batch has the shares.
    void take_turn() {
        const auto due = static_cast<double>(++turns_);
        const auto behind = [&](const Part& part) {
            return std::fma(part.share, due, -static_cast<double>(part.taken));
        };
        latest_ = std::ranges::max_element(parts_, {}, behind) - parts_.begin();
        parts_[latest_].taken++;
    }

    std::vector<Part> parts_;
    int64_t first_pass_ = 0;
    int64_t turns_ = 0;
    size_t latest_ = 0;
};

}  // namespace titanite
