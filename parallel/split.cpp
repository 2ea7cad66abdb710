#include "parallel/split.h"

#include "kernels/elementwise.h"

namespace titanite {

Tensor Split::all_gather(const Tensor& part) const {
    if (group->size() == 1) return part;
    EXPECT(part.rows() == mine().count);
    Tensor whole = group->device().empty(part.dtype(), cuts.total(), part.columns());
    group->device().run(Copy{my_rows(whole), part});
    fill_in(whole);
    return whole;
}

void Split::fill_in(const Tensor& whole) const {
    if (group->size() == 1) return;
    Tensor part = my_rows(whole);
    group
        ->exchange(
            {"all_gather", reads(part), writes(whole), 0}, [&](int) { return part; },
            [&](int member) { return rows_of(whole, member); })
        .wait();
}

// NCCL's own would round a bf16 sum at every hop.
Tensor Split::reduce_scatter(const Tensor& whole) const {
    if (group->size() == 1) return whole;
    EXPECT(whole.rows() == cuts.total());
    Device& device = group->device();
    const int64_t rows = mine().count;
    const Tensor arrived = device.empty(whole.dtype(), group->size() * rows, whole.columns());
    group
        ->exchange(
            {"reduce_scatter", reads(whole), writes(arrived), 0}, [&](int member) { return rows_of(whole, member); },
            [&](int member) { return arrived.slice_rows(member * rows, rows); })
        .wait();
    Tensor sum = device.empty(whole.dtype(), rows, whole.columns());
    device.run(SumParts{sum, arrived});
    return sum;
}

void sum_in_place(Group& group, const Tensor& x) {
    if (group.size() == 1) return;
    const Split split{&group, Cuts::even(x.rows(), group.size())};
    group.device().run(Copy{split.my_rows(x), split.reduce_scatter(x)});
    split.fill_in(x);
}

}  // namespace titanite
