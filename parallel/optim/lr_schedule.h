// The learning rate at each step, as transformers' schedulers give it.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace titanite {

enum class LrShape { constant, linear, cosine, wsd };

inline const char* name_of(LrShape shape) {
    return std::array{"constant", "linear", "cosine", "wsd"}[static_cast<int>(shape)];
}

struct LrSchedule {
    LrShape shape;
    double peak;
    double floor;  // where the decay would end, one step after the last
    int64_t steps;
    int64_t warmup_steps;
    int64_t decay_steps;  // wsd (warm-up, stable, decay) holds the peak until this many are left; then a cosine

    // `step` counts from 1. The rate goes by the steps already done, so a warm-up starts at exactly 0.
    double at(int64_t step) const {
        const int64_t done = step - 1;
        if (done < warmup_steps) return peak * static_cast<double>(done) / static_cast<double>(warmup_steps);
        const int64_t decay_start = shape == LrShape::wsd ? std::max(warmup_steps, steps - decay_steps) : warmup_steps;
        if (shape == LrShape::constant || done <= decay_start) return peak;
        const double progress = static_cast<double>(done - decay_start) / static_cast<double>(steps - decay_start);
        const double left = shape == LrShape::linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
        return floor + (peak - floor) * left;
    }
};

}  // namespace titanite
