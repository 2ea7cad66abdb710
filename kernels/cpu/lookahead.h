// Prefetching that costs nothing. A burst of prefetches stalls a core much as the loads would, so the innermost matmul
// asks for one cache line at a time, between its multiply-adds.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/extent.h"

namespace titanite::cpu {

// Parts of some rows in memory. They need not exist.
struct Region {
    const std::byte* first = nullptr;
    int64_t stride = 0;  // in bytes
    int64_t rows = 0;
    int64_t row_bytes = 0;

    template <class T>
    static Region of(const T* corner, int64_t stride, int64_t rows, int64_t columns) {
        constexpr int64_t size = sizeof(T);
        return {reinterpret_cast<const std::byte*>(corner), stride * size, rows, columns * size};
    }

    // One of so many parts, by rows. Before the first and after the last they are empty.
    Region part(int64_t index, int64_t parts) const {
        const Extent mine = Extent{index, 1}.times(divide_up(rows, parts)).within({0, rows});
        return {first + mine.first * stride, stride, mine.count, row_bytes};
    }
};

// Up to 8 regions that will be wanted soon, the most urgent first.
class Lookahead {
public:
    void add(const Region& region) {
        if (region.rows > 0) regions_.at(count_++) = region;
    }

    // Asks for the next line, and says whether there was one.
    [[gnu::always_inline]] bool fetch_line() {
        if (line_ >= row_end_ && !start_row()) return false;
        __builtin_prefetch(line_);
        line_ += 64;
        return true;
    }

    void fetch_rest() {
        while (fetch_line()) {
        }
    }

private:
    [[gnu::always_inline]] bool start_row() {
        if (current_ == count_) return false;
        Region& region = regions_[current_];
        line_ = region.first - reinterpret_cast<uintptr_t>(region.first) % 64;
        row_end_ = region.first + region.row_bytes;
        region.first += region.stride;
        if (--region.rows == 0) current_++;
        return true;
    }

    const std::byte* line_ = nullptr;
    const std::byte* row_end_ = nullptr;
    int current_ = 0;
    int count_ = 0;
    std::array<Region, 8> regions_;
};

}  // namespace titanite::cpu
