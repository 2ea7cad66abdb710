// Which samples --eval-split takes away from training.
//
// The samples are cut into as many even runs as are to be held out, and each run gives up one, at a random place. So a
// sorted file is covered evenly, and no list is kept. The choice depends only on the two counts.
#pragma once

#include "core/random.h"

namespace titanite {

// Of 0 to count - 1, of which those that pass come first.
template <class Test>
int64_t count_leading(int64_t count, const Test& test) {
    int64_t passing = 0;
    while (passing < count) {
        const int64_t middle = (passing + count) / 2;
        test(middle) ? passing = middle + 1 : count = middle;
    }
    return passing;
}

class HeldOut {
public:
    HeldOut(int64_t samples, int64_t held) : samples_(samples), held_(held) {}

    int64_t held() const { return held_; }
    int64_t kept() const { return samples_ - held_; }

    // The index, among all the samples, of the nth that is held out, or kept.
    int64_t held_at(int64_t n) const {
        return start(n) + static_cast<int64_t>(random_.bits(n) % (start(n + 1) - start(n)));
    }
    int64_t kept_at(int64_t n) const {
        // The mth that is held out has held_at(m) - m kept ones before it.
        return n + count_leading(held_, [&](int64_t m) { return held_at(m) - m <= n; });
    }

private:
    int64_t start(int64_t run) const { return static_cast<int64_t>(static_cast<__int128>(run) * samples_ / held_); }

    int64_t samples_;
    int64_t held_;
    Random random_{0, "held out"};
};

}  // namespace titanite
