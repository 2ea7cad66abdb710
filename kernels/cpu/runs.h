// For the optimizers' passes over long, flat tensors.
#pragma once

#include <array>
#include <numeric>

#include "kernels/cpu/threads.h"

namespace titanite::cpu {

constexpr int64_t run_length = 4096;  // short enough for an fp32 sum, and to stay in cache

// Calls body(first, count) for runs that cover so many elements.
template <class Body>
void parallel_runs(int64_t elements, const Body& body) {
    parallel_rows(divide_up(elements, run_length), run_length,
                  [&](int64_t run) { body(run * run_length, std::min(run_length, elements - run * run_length)); });
}

// The sum of term(first, count) over such runs.
template <class Term>
double parallel_sum(int64_t elements, const Term& term) {
    const Ranges ranges(elements, 1);
    std::array<double, Ranges::most> sums{};
    parallel_for(ranges.size(), [&](int64_t range) {
        double sum = 0;
        for (int64_t first = ranges.first(range); first < ranges.end(range); first += run_length)
            sum += term(first, std::min(run_length, ranges.end(range) - first));
        sums[range] = sum;
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace titanite::cpu
