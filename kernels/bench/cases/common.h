// What the files of this folder share: forms of tensor, tolerances, and ways to make values.
#pragma once

#include <algorithm>
#include <numeric>

#include "kernels/bench/cases.h"

namespace titanite::bench {

using Values = std::vector<float>;

// With a row for each token. The default form is an activation, whose rows may lie apart.
constexpr Form flat{.contiguous = true};
constexpr Form flat_fp32{DType::fp32, true};
constexpr Form indices{DType::int32, true};
// Parameters, their gradients, and lists.
constexpr Form matrix{.per_token = false};
constexpr Form matrix_fp32{DType::fp32, false, false};
constexpr Form vector{{}, true, false};
constexpr Form vector_fp32{DType::fp32, true, false};
constexpr Form vector_int32{DType::int32, true, false};

constexpr Tolerance exact{.exact = true};
constexpr float eps = 1e-2F;  // large enough that leaving it out shows

// Two orders of adding up terms of size 1 differ by a random walk.
inline Tolerance sum_of(int64_t terms) { return {64 + 4 * std::sqrt(terms), 0, std::max(1.0, std::sqrt(terms))}; }

inline const char* when(bool holds, const char* words) { return holds ? words : ""; }
inline std::string shape(int64_t rows, int64_t columns) { return fmt::format("{} x {}", rows, columns); }

// The numbers below `count`, in random order.
inline Values shuffled(const Random& random, int64_t count) {
    Values values(count);
    std::iota(values.begin(), values.end(), 0.0F);
    for (int64_t i = count - 1; i > 0; i--) std::swap(values[i], values[random.bits(i) % (i + 1)]);
    return values;
}

template <class Value>
Values tabulate(int64_t count, const Value& value) {
    Values values(count);
    for (int64_t i = 0; i < count; i++) values[i] = static_cast<float>(value(i));
    return values;
}

inline Tensor offsets_of(Operands& in, const std::vector<int64_t>& counts) {
    Values offsets(counts.size() + 1);
    std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
    return in.given(std::ssize(offsets), 1, vector_int32, offsets);
}

inline int64_t total(const std::vector<int64_t>& counts) {
    return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

}  // namespace titanite::bench
