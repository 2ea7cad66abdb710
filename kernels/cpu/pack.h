// Packing: copying part of an operand into scratch, as words (see vector.h) in the order that tile_matmul reads them.
#pragma once

#include "kernels/cpu/operand.h"
#include "kernels/cpu/vector.h"

namespace titanite::cpu {

// Both write whole vectors in both directions, with zeros beyond the edges, so `to` must have room for those.

// `a` is (m, k). Row i of `to` gets the words of its row i.
template <class T>
void pack_left(Rows to, Operand<T> a, int64_t m, int64_t k);

// `b` is (k, n). Column j of `to` gets the words of its column j.
template <class T>
void pack_right(Rows to, Operand<T> b, int64_t k, int64_t n);

}  // namespace titanite::cpu
