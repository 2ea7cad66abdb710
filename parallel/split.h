// The rows of a tensor, shared out among the members of a group.
//
// Tensor parallelism, with Megatron's sequence parallelism, is two collectives. Between its products a layer has all
// the rows (tokens) and some of the columns, and elsewhere some of the rows. With i and j for members:
//
//     all_gather        whole_j[rows of i] = part_i, for every j
//     reduce_scatter    part_i = the sum over j of whole_j[rows of i]
//
// Each is the other's backward. In a gather, part_i is used once on every member, so its gradient is the sum over j of
// dwhole_j[rows of i]. In a reduce-scatter, each whole_j[rows of i] is one term of part_i, so its gradient is dpart_i.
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
    Tensor all_gather(const Tensor& part) const;
    // Likewise, into a tensor that already has this member's.
    void fill_in(const Tensor& whole) const;

    // This member's rows of the sum of every member's `whole`. They are added in fp32, in the members' order.
    Tensor reduce_scatter(const Tensor& whole) const;

    Group* group = nullptr;
    Cuts cuts;
};

// x = the sum of every member's, for an fp32 tensor of any size. All get the same bits.
void sum_in_place(Group& group, const Tensor& x);

}  // namespace titanite
