// The vision tower's input: pixels, and the table of learned positions stretched over each image. P counts patches.
#pragma once

#include "kernels/op.h"

namespace titanite {

// out = byte * scale[channel] + shift[channel]
struct NormalizePixels {
    Tensor out;     // (P, 3 n): all of one channel, then the next
    Tensor pixels;  // (P, 3 n) uint8
    std::array<float, 3> scale;
    std::array<float, 3> shift;

    OpInfo describe() const {
        EXPECT(out.has_shape(pixels.rows(), pixels.columns()) && out.columns() % 3 == 0);
        return {"normalize_pixels", reads(pixels), writes(out), 2 * out.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// x += the table, resampled bilinearly with its corners on the image's corner patches.
struct AddPositions {
    Tensor x;       // (P, D)
    Tensor table;   // (side², D)
    Tensor places;  // (P, 4) int32: the patch's row and column, then its image's rows and columns
    int64_t side;

    OpInfo describe() const {
        EXPECT(table.has_shape(side * side, x.columns()) && places.has_shape(x.rows(), 4));
        return OpInfo{"add_positions", reads(x, table, places), writes(x), 8 * x.size()}.leaving(
            bytes_beyond(table, 4 * x.rows()));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The forward is x[p] += the sum over four table rows r of w[p, r] * table[r], where w depends only on the places.
// So ∂x[p]/∂table[r] = w[p, r], and each patch gives its gradient to the rows that it read, with the same weights:
//     dtable[r] += the sum over patches p of w[p, r] * dy[p]
struct PositionsBackward {
    Tensor dtable;  // (side², D) fp32
    Tensor dy;      // (P, D)
    Tensor places;  // (P, 4)
    int64_t side;

    OpInfo describe() const {
        EXPECT(dtable.has_shape(side * side, dy.columns()) && places.has_shape(dy.rows(), 4));
        return OpInfo{"positions_backward", reads(dtable, dy, places), writes(dtable), 8 * dy.size()}
            .in_launches(2)
            .leaving(2 * bytes_beyond(dtable, 4 * dy.rows()));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
