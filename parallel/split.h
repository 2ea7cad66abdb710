// The rows of a tensor, shared out among the members of a group.
//
// Tensor parallelism, with Megatron's sequence parallelism, is two collectives. Between its matmuls a layer has all
// the rows (tokens) and some of the columns, and elsewhere some of the rows. With i and j for members:
//
//     all_gather        whole_j[rows of i] = part_i, for every j
//     reduce_scatter    part_i = the sum over j of whole_j[rows of i]
//
// Each is the other's backward. In a gather, part_i is used once on every member, so its gradient is the sum over j of
// dwhole_j[rows of i]. In a reduce-scatter, each whole_j[rows of i] is one term of part_i, so its gradient is dpart_i.
//
// A collective's parts are equal, so shorter ones are padded. With Cuts::chunks the padding is all at the end, and
// costs no copy of the whole.
#pragma once

#include "core/extent.h"
#include "parallel/comm/group.h"

namespace titanite {

struct Split {
    Extent mine() const { return cuts[group->index()]; }
    Tensor rows_of(const Tensor& whole, int member) const {
        return whole.slice_rows(cuts[member].first, cuts[member].count);
    }
    Tensor my_rows(const Tensor& whole) const { return rows_of(whole, group->index()); }

    // Every member's rows.
    Arriving all_gather(const Tensor& part) const;
    // Likewise, into a tensor of fp32 or int32 that already has this member's.
    void fill_in(const Tensor& whole) const;

    // This member's rows of the sum of every member's `whole`, which must come from empty().
    Arriving reduce_scatter(const Tensor& whole) const;
    Tensor empty(DType dtype, int64_t columns) const;

    Group* group = nullptr;
    Cuts cuts;
};

}  // namespace titanite
