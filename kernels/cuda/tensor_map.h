// How TMA, Hopper's copy engine, is told of a matrix whose rows are divided into groups that only the GPU knows.
//
// TMA clips a box at its tensor's edges, but these boxes must also stop at their group's last row. So the map has two
// dimensions that both go down a row, y and z, and y ends at `far`. A box that starts at y = far - n has n rows inside
// the tensor, and z moves them to any place. The `far` rows too many are taken back by a fourth dimension, w = far,
// whose stride makes the address wrap round at 2^64. An earlier start would do the same, but for a load the map's start
// must be mapped memory. The idea is that of Triton's ragged descriptors.
#pragma once

#include <cuda.h>

#include "core/tensor.h"

namespace titanite::cuda {

// A box's rows have this many bytes. In shared memory they are swizzled: the 16-byte chunk c of row r lies in place
// c ^ (r % 8), so that the chunks of a column are in different banks.
constexpr int box_row_bytes = 128;

constexpr int far = 1 << 30;

// TMA wants rows that start and end on multiples of 16 bytes.
bool suits_tma(const Tensor& matrix);

CUtensorMap ragged_map(const Tensor& matrix, int box_rows);

}  // namespace titanite::cuda
