// How the CPU kernels share out their work.
//
// Work is cut into pieces beforehand, and free threads take the next piece. Sums across pieces are added in order
// afterwards. So a thread that is held up delays nobody, and a run repeats bit for bit.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/busy_workers.h"
#include "core/extent.h"

namespace titanite::cpu {

// Calls body(i) for each i below `count`.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
    // While the loader has half the cores, a team would spin at the loop's end for members that have none.
    int64_t first = 0;
    while (first < count && (first + 1 == count || 2 * busy_workers >= omp_get_max_threads())) body(first++);
    if (first == count) return;
#pragma omp parallel for schedule(dynamic)
    for (int64_t i = first; i < count; i++) body(i);
}

// [0, count) cut into ranges that are each worth waking a thread for, when an item has `width` elements.
struct Ranges {
    static constexpr int64_t most = 128;

    Ranges(int64_t items, int64_t width)
        : count(items), length(std::max(divide_up(16384, std::max<int64_t>(width, 1)), divide_up(items, most))) {}

    int64_t size() const { return divide_up(count, length); }
    int64_t first(int64_t range) const { return range * length; }
    int64_t end(int64_t range) const { return std::min(count, first(range) + length); }

    int64_t count;
    int64_t length;
};

// Calls body(first, end) for ranges that cover [0, count).
template <class Body>
void parallel_ranges(int64_t count, int64_t width, const Body& body) {
    const Ranges ranges(count, width);
    parallel_for(ranges.size(), [&](int64_t range) { body(ranges.first(range), ranges.end(range)); });
}

// Calls body(row) for each row.
template <class Body>
void parallel_rows(int64_t rows, int64_t width, const Body& body) {
    parallel_ranges(rows, width, [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; row++) body(row);
    });
}

// Calls body(first, end) for bands of columns: for kernels in which several rows add into one.
template <class Body>
void parallel_columns(int64_t rows, int64_t columns, const Body& body) {
    constexpr int64_t band = 128;
    parallel_ranges(divide_up(columns, band), rows * band,
                    [&](int64_t first, int64_t end) { body(first * band, std::min(columns, end * band)); });
}

// Working memory of one thread, declared `thread_local` by the kernel that needs it. It only ever grows, so once the
// largest shapes have been seen nothing is allocated.
class Scratch {
public:
    float* get(int64_t count) {
        constexpr int64_t line = 16;  // floats in a cache line
        if (std::ssize(values_) < count + line) values_ = std::vector<float>(count + line);
        return values_.data() + (line - reinterpret_cast<uintptr_t>(values_.data()) / sizeof(float) % line);
    }

private:
    std::vector<float> values_;
};

// For sums over rows, such as a norm's weight gradient. Calls body(row, sums) for each row, where `sums` is
// `sum_count` numbers that belong to the row's range. Returns their totals, which are good until the next call.
template <class Body>
const float* parallel_row_sums(int64_t rows, int64_t width, int64_t sum_count, const Body& body) {
    thread_local Scratch scratch;
    const Ranges ranges(rows, width);
    const int64_t stride = round_up(sum_count, 16);
    float* totals = scratch.get((ranges.size() + 1) * stride);
    parallel_for(ranges.size(), [&](int64_t range) {
        float* sums = totals + (range + 1) * stride;
        std::fill_n(sums, sum_count, 0.0F);
        for (int64_t row = ranges.first(range); row < ranges.end(range); row++) body(row, sums);
    });
    std::fill_n(totals, sum_count, 0.0F);
    for (int64_t range = 1; range <= ranges.size(); range++) {
        for (int64_t i = 0; i < sum_count; i++) totals[i] += totals[range * stride + i];
    }
    return totals;
}

}  // namespace titanite::cpu
