// Prefetching that costs nothing. A burst of prefetches stalls a core much as the loads would, so the innermost matmul
// asks for one cache line at a time, between its multiply-adds.
#pragma once

#include <algorithm>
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

// Up to 8 regions that will be wanted soon, the most urgent first. They are fetched into the second-level cache, since
// a matmul soon sweeps the first.
class Lookahead {
public:
    // `count` groups of neighbouring cache lines.
    struct Run {
        const std::byte* group;
        int64_t group_bytes;
        int64_t count;

        [[gnu::always_inline]] void fetch(int64_t line) const { __builtin_prefetch(group + line * 64, 0, 2); }
        bool advance() {
            group += group_bytes;
            return --count > 0;
        }
    };

    // Asks again and again for lines that are there already, which is cheaper than a test in the loop.
    static Run idle(int64_t count) {
        alignas(64) static const std::array<std::byte, 128> at_hand{};
        return {at_hand.data(), 0, count};
    }

    void add(const Region& region) {
        if (region.rows > 0 && region.row_bytes > 0) regions_.at(count_++) = region;
    }

    // From 1 to `most` groups of so many lines: the rest of a row, or else an idle run.
    [[gnu::always_inline]] Run take(int64_t most, int64_t lines) {
        if (!has_more()) return idle(most);
        const Run run{line_, 64 * lines, std::min(most, divide_up(row_end_ - line_, 64 * lines))};
        line_ += run.count * run.group_bytes;
        return run;
    }

    void fetch_rest() {
        for (; has_more(); line_ += 64) __builtin_prefetch(line_, 0, 2);
    }

private:
    [[gnu::always_inline]] bool has_more() {
        if (line_ < row_end_) return true;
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
