// Whether a 16-bit type can hold what a run has learned.
//
// bf16's values are 0.4 to 0.8% apart, and a short run at a low rate moves most weights by less, so that rounding takes
// them back to where they began. With w0 the first weights, w the trained ones and r() the rounding,
//
//     learned = Σ (w - w0)²        lost = Σ ((r(w) - r(w0)) - (w - w0))²
//
// Where an update is rounded away whole, lost / learned is the share of it that goes, and to first order the share of
// the fall in loss. The sums are kept for each part of the model, since the parts can learn at different rates.
#pragma once

#include <span>

#include "model/config/tuning.h"

namespace titanite {

class RoundingLoss {
public:
    // Some of a tensor's elements before and after training. `type` is as safetensors spells it.
    void add(const std::string& tensor, const std::string& type, std::span<const float> first,
             std::span<const float> trained);
    RoundingLoss& operator+=(const RoundingLoss& other);

    bool is_noticeable() const;

private:
    std::array<double, all_parts.size()> learned_{};
    std::array<double, all_parts.size()> lost_{};
};

}  // namespace titanite
