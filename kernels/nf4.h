// NF4, QLoRA's four bits for a frozen weight, with the values that bitsandbytes gives.
//
// A matrix is cut, in row-major order, into blocks of 64. A block's scale is its largest magnitude, and a weight's code
// is the number of the level nearest to weight / scale. The levels are quantiles of a normal distribution, so trained
// weights use all of them about equally.
#pragma once

#include <span>

#include "kernels/op.h"

namespace titanite {

constexpr int64_t nf4_block = 64;
constexpr int64_t nf4_per_word = 8;  // the first in the lowest bits
constexpr int64_t nf4_words = nf4_block / nf4_per_word;

struct Nf4Levels {
    float of[16];
};
constexpr Nf4Levels nf4_levels{{-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                                -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
                                0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
                                0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F}};

// On the host. Gives each of a block's weights its code, and returns the scale.
float quantize_nf4(std::span<uint8_t> codes, std::span<const float> block);

// With i = first + row * stride + column:  out[row, column] = level[the i-th code] * that code's scale
//
// 64 codes share one scale, unless tensor parallelism cuts through the blocks. Then each of the shorter runs that stay
// together has a copy of its block's.
struct Dequantize {
    Tensor out;     // (R, C)
    Tensor codes;   // (N / 64, 8) int32
    Tensor scales;  // (N / 64, 64 / run) fp32, where the run is a power of two
    int64_t first;
    int64_t stride;

    int64_t run() const { return nf4_block / scales.columns(); }

    OpInfo describe() const {
        EXPECT(codes.has_shape(scales.rows(), nf4_words) && nf4_block % scales.columns() == 0);
        EXPECT(out.size() == 0 || first + (out.rows() - 1) * stride + out.columns() <= codes.rows() * nf4_block);
        const int64_t used = divide_up(out.size(), nf4_block);
        return OpInfo{"dequantize", reads(codes, scales), writes(out), out.size()}.leaving(bytes_beyond(codes, used) +
                                                                                           bytes_beyond(scales, used));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
