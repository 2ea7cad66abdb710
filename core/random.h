// Random numbers as a pure function of a key and a counter, so that any rank can draw any part of a sequence.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace titanite {

class Random {
public:
    // Sequences with different names are independent.
    Random(uint64_t seed, std::string_view name) : key_(mix(seed)) {
        for (const char letter : name) key_ = bits(static_cast<unsigned char>(letter));
    }

    uint64_t bits(uint64_t index) const { return mix(key_ + (index + 1) * 0x9e3779b97f4a7c15); }

    // In [0, 1).
    double uniform(uint64_t index) const { return static_cast<double>(bits(index) >> 11) * 0x1p-53; }

    // Mean 0 and deviation 1, by Box and Muller's transform.
    float normal(uint64_t index) const {
        const uint64_t word = bits(index);
        const float radius = std::sqrt(-2 * std::log(static_cast<float>((word >> 32) + 1) * 0x1p-32F));
        return radius * std::cos(static_cast<float>(word & 0xffffff) * 0x1p-23F * std::numbers::pi_v<float>);
    }

private:
    // SplitMix64's output function.
    static uint64_t mix(uint64_t x) {
        x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
        x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
        return x ^ (x >> 31);
    }

    uint64_t key_;
};

}  // namespace titanite
