#include "parallel/optim/sparse_update.h"

#include <numeric>

namespace titanite {

ShardState SparseUpdate::make_state(ParamBuffer& buffer) {
    if (!buffer.kind().sparse->row_wise) return {buffer, {sum_of_squares}};
    ShardState state(buffer, {});
    state.by_row.push_back(
        {row_sum_of_squares, buffer.mesh().device().zeros(DType::fp32, buffer.stacked_rows().rows())});
    return state;
}

SparseUpdate::SparseUpdate(const ShardState& state, const Tensor& total)
    : state_(state), buffer_(*state.buffer), tower_(buffer_.mesh().table()) {
    Device& device = tower_.device();
    const Labelled in_block(device, buffer_.name());
    const SparseKind& kind = *buffer_.kind().sparse;

    const auto [rows, offsets, dy] = std::exchange(buffer_.sparse_gradient, {});
    gradient_ = {device.workspace(DType::int32, rows.rows(), row_number_words),
                 device.workspace(DType::int32, rows.rows()), dy};
    device.run(SortByRow{gradient_.sorted, gradient_.bags, rows, offsets, buffer_.stacked_rows().rows()});
    if (kind.holding == SparseKind::Holding::copy && tower_.size() > 1) sum_over_copies();

    squares_ = device.workspace(DType::fp32, gradient_.size());
    device.run(
        SquareRowGradients{squares_, buffer_.is_first_copy() ? total : device.workspace(DType::fp32, 1), gradient_});
    // Those who share a row's columns have the same look-ups in the same order, and must keep one sum for the row.
    if (kind.row_wise && kind.holding == SparseKind::Holding::some_columns)
        summing_squares_ = tower_.all_reduce(squares_);
}

// Each copy has seen only its own samples. The sum is then taken as a bag for each row; where it is 0, nothing changes.
void SparseUpdate::sum_over_copies() {
    Device& device = tower_.device();
    const int64_t count = buffer_.stacked_rows().rows();
    const Tensor dtable = device.zeros(DType::fp32, count, gradient_.dy.columns());
    device.run(AddRowGradients{dtable, gradient_});
    Pending summing = tower_.all_reduce(dtable);

    std::vector<int64_t> rows(device.is_null() ? 0 : count);
    std::vector<int32_t> bags(rows.size());
    std::iota(rows.begin(), rows.end(), 0);
    std::iota(bags.begin(), bags.end(), 0);
    gradient_ = {device.workspace(DType::int32, count, row_number_words), device.upload(bags, count), dtable};
    device.upload(gradient_.sorted, rows.data(), gradient_.sorted.bytes());
    summing.wait();
}

void SparseUpdate::apply(double lr, double eps, const Tensor& clip) {
    Device& device = tower_.device();
    const Labelled in_block(device, buffer_.name());
    summing_squares_.wait();
    const Tensor table = buffer_.stacked_rows();
    const bool row_wise = buffer_.kind().sparse->row_wise;
    const Tensor sums = row_wise
                            ? state_.by_row[0].values
                            : state_[sum_of_squares].slice_rows(0, table.size()).reshape(table.rows(), table.columns());
    device.run(SparseAdagrad{table, sums, gradient_, row_wise ? squares_ : Tensor(),
                             buffer_.params()[0].slices[0].whole_columns(), clip, static_cast<float>(lr),
                             static_cast<float>(eps)});
}

}  // namespace titanite
