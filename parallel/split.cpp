#include "parallel/split.h"

#include "kernels/elementwise.h"

namespace titanite {
namespace {

int64_t longest_part(const Cuts& cuts) {
    int64_t longest = 0;
    for (int member = 0; member < cuts.size(); member++) longest = std::max(longest, cuts[member].count);
    return longest;
}

bool is_padded_only_at_end(const Cuts& cuts, int64_t each) {
    for (int member = 0; member < cuts.size(); member++) {
        if (cuts[member].first != std::min(member * each, cuts.total())) return false;
    }
    return true;
}

}  // namespace

Tensor Split::empty(DType dtype, int64_t columns) const {
    return group->device().empty(dtype, group->size() * longest_part(cuts), columns).slice_rows(0, cuts.total());
}

Arriving Split::all_gather(const Tensor& part) const {
    if (group->size() == 1) return {part};
    EXPECT(part.rows() == mine().count);
    if (part.dtype() == DType::int32) {  // Copy takes only floats, and keeps their bits
        Arriving bits = all_gather(part.as(DType::fp32));
        bits.tensor = bits.tensor.as(DType::int32);
        return bits;
    }
    Device& device = group->device();
    const int64_t each = longest_part(cuts);
    Tensor padded = device.empty(part.dtype(), group->size() * each, part.columns());
    const Tensor sent = part.rows() == each ? part : padded.slice_rows(group->index() * each, each);
    if (part.rows() < each) device.run(Copy{sent.slice_rows(0, part.rows()), part});
    Pending pending = group->all_gather(padded, sent);
    if (is_padded_only_at_end(cuts, each)) return {padded.slice_rows(0, cuts.total()), std::move(pending), true};

    pending.wait();
    const Tensor whole = device.empty(part.dtype(), cuts.total(), part.columns());
    for (int member = 0; member < group->size(); member++)
        device.run(Copy{rows_of(whole, member), padded.slice_rows(member * each, cuts[member].count)});
    return {whole, {}, true};
}

void Split::fill_in(const Tensor& whole) const {
    if (group->size() == 1) return;
    const Tensor bits = whole.as(DType::fp32);
    group->device().run(Copy{bits, all_gather(my_rows(bits)).wait()});
}

Arriving Split::reduce_scatter(const Tensor& whole) const {
    if (group->size() == 1) return {whole};
    EXPECT(whole.rows() == cuts.total());
    Device& device = group->device();
    const int64_t each = longest_part(cuts);
    Tensor padded = whole.extended_to(group->size() * each);
    if (!is_padded_only_at_end(cuts, each)) {
        padded = device.empty_like(padded);
        for (int member = 0; member < group->size(); member++)
            device.run(Copy{padded.slice_rows(member * each, cuts[member].count), rows_of(whole, member)});
    }
    const Tensor sum = device.empty(whole.dtype(), each, whole.columns());
    return {sum.slice_rows(0, mine().count), group->reduce_scatter(sum, padded), true};
}

}  // namespace titanite
