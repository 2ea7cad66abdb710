// Where Hopper's instructions find each element. tests/cute/ holds these rules to NVIDIA's own, in CuTe.
#pragma once

#include <cstdint>

namespace titanite::simt {

// A swizzle of 32, 64 or 128 bytes, or none with 16. It acts on the address in shared memory, not on an offset.
inline uint32_t swizzled(uint32_t address, uint32_t span) { return address ^ (address / 128 % (span / 16) * 16); }

// Of a byte of a box that TMA copies. Its rows are as long as the swizzle's span.
inline uint32_t address_in_box(uint32_t start, uint32_t span, uint32_t row, uint32_t byte) {
    return swizzled(start + row * span + byte, span);
}

// An operand of wgmma, in bf16.
struct Described {
    // Of element k of the depth, in a row of a or a column of b.
    uint32_t address(uint32_t line, uint32_t k) const {
        const auto field = [&](int bit) { return static_cast<uint32_t>(descriptor >> bit & 0x3fff) * 16; };
        const uint32_t start = field(0), leading = field(16), stride = field(32);
        if (descriptor >> 62 == 0)
            return start + line / 8 * stride + k / 8 * leading +
                   (depth_down ? k % 8 * 16 + line % 8 * 2 : line % 8 * 16 + k % 8 * 2);
        const uint32_t span = 256 >> (descriptor >> 62);
        return swizzled(
            start + (depth_down ? 2 * line / span * leading + 2 * line % span + k / 8 * stride + k % 8 * span
                                : line / 8 * stride + line % 8 * span + 2 * k),
            span);
    }

    bool operator==(const Described&) const = default;

    uint64_t descriptor;
    bool depth_down;
};

struct SumPlace {
    int row;
    int column;
};

// Of one of the registers of one of a warpgroup's 128 threads.
inline SumPlace place_of_sum(int thread, int index) {
    return {thread / 32 * 16 + thread % 32 / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
}

}  // namespace titanite::simt
