#include "model/layers/head_exchange.h"

#include "kernels/elementwise.h"

namespace titanite {

void HeadExchange::give(int member, int tensor, Extent columns) {
    std::vector<Columns>& list = columns_[member];
    if (!list.empty() && list.back().tensor == tensor && list.back().extent.end() == columns.first) {
        list.back().extent.count += columns.count;
    } else {
        list.push_back({tensor, columns});
    }
    if (member == 0) width_ += columns.count;
}

template <class Visit>
void HeadExchange::for_each_match(const Tensor& packed, std::span<const Tensor> tensors, const Visit& visit) const {
    const int64_t rows = tensors[0].rows();
    for (int64_t member = 0; member < std::ssize(columns_); member++) {
        int64_t first = 0;
        for (const auto& [tensor, extent] : columns_[member]) {
            visit(packed.slice_rows(member * rows, rows).slice_columns(first, extent.count),
                  tensors[tensor].slice_columns(extent.first, extent.count));
            first += extent.count;
        }
    }
}

Tensor HeadExchange::to_heads(const Pass& pass, const Split& cp, std::span<const Tensor> tensors) const {
    const int64_t rows = cp.mine().count;
    const Tensor packed = pass.empty(cp.group->size() * rows, width_);
    for_each_match(packed, tensors, [&](const Tensor& to, const Tensor& from) { pass.run(Copy{to, from}); });
    const Tensor x = pass.empty(cp.cuts.total(), width_);
    const auto outgoing = [&](int member) { return packed.slice_rows(member * rows, rows); };
    const auto incoming = [&](int member) { return cp.rows_of(x, member); };
    return pass.await(
        {x, cp.group->exchange({"all_to_all", reads(packed), writes(x), 0}, outgoing, incoming), cp.group->size() > 1});
}

void HeadExchange::add_to_tokens(const Pass& pass, const Split& cp, const Tensor& x,
                                 std::span<const Tensor> tensors) const {
    const int64_t rows = cp.mine().count;
    const Tensor packed = pass.empty(cp.group->size() * rows, width_);
    const auto outgoing = [&](int member) { return cp.rows_of(x, member); };
    const auto incoming = [&](int member) { return packed.slice_rows(member * rows, rows); };
    pass.await({packed, cp.group->exchange({"all_to_all", reads(x), writes(packed), 0}, outgoing, incoming),
                cp.group->size() > 1});
    for_each_match(packed, tensors, [&](const Tensor& from, const Tensor& to) { pass.run(Add{to, to, from}); });
}

}  // namespace titanite
