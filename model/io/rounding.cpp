#include "model/io/rounding.h"

#include "core/safetensors.h"

namespace titanite {

void RoundingLoss::add(const std::string& tensor, const std::string& type, std::span<const float> first,
                       std::span<const float> trained) {
    std::vector<float> first_stored(first.begin(), first.end());
    std::vector<float> stored(trained.begin(), trained.end());
    round_as_stored(type, first_stored);
    round_as_stored(type, stored);
    double learned = 0;
    double lost = 0;
#pragma omp simd reduction(+ : learned, lost)
    for (int64_t i = 0; i < std::ssize(trained); i++) {
        const double update = trained[i] - first[i];
        const double error = (stored[i] - first_stored[i]) - update;
        learned += update * update;
        lost += error * error;
    }
    learned_[static_cast<int>(part_of(tensor))] += learned;
    lost_[static_cast<int>(part_of(tensor))] += lost;
}

RoundingLoss& RoundingLoss::operator+=(const RoundingLoss& other) {
    for (size_t part = 0; part < lost_.size(); part++) {
        learned_[part] += other.learned_[part];
        lost_[part] += other.lost_[part];
    }
    return *this;
}

// A weight beyond fp16's range loses infinitely much.
bool RoundingLoss::is_noticeable() const {
    constexpr double tolerated = 0.02;
    for (size_t part = 0; part < lost_.size(); part++) {
        if (!(lost_[part] <= tolerated * learned_[part])) return true;
    }
    return false;
}

}  // namespace titanite
