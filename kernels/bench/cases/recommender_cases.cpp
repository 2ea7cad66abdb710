// The cases of bags.h, interaction.h, relu.h and binary_cross_entropy.h.
#include "kernels/bags.h"
#include "kernels/bench/cases/common.h"
#include "kernels/binary_cross_entropy.h"
#include "kernels/interaction.h"
#include "kernels/relu.h"

namespace titanite::bench {
namespace {

// Bags of up to twice `mean` look-ups, some empty. Half the look-ups are of three hot rows.
struct RandomBags {
    RandomBags(int64_t count, int64_t mean, int64_t table_rows) {
        const Random random(0, "bags");
        for (int64_t bag = 0; bag < count; bag++) {
            lengths.push_back(static_cast<int64_t>(random.bits(bag) % (2 * mean + 1)));
            for (int64_t i = 0; i < lengths.back(); i++) {
                const uint64_t bits = random.bits(count + lookups.size());
                const int64_t choices = bits % 2 == 0 ? table_rows : std::min<int64_t>(table_rows, 3);
                lookups.emplace_back(table_rows - 1 - static_cast<int64_t>(bits / 2 % choices), bag);
            }
        }
    }

    int64_t size() const { return std::ssize(lookups); }

    Tensor rows(Operands& in) const {
        return in.given(size(), row_number_words, vector_int32, tabulate(2 * size(), [&](int64_t i) {
                            return i % 2 == 0 ? in.rows_before() + lookups[i / 2].first : 0;
                        }));
    }

    RowGradients gradients(Operands& in, int64_t width) {
        std::ranges::sort(lookups);
        const Tensor sorted = rows(in);
        const Tensor bags =
            in.given(size(), 1, vector_int32, tabulate(size(), [&](int64_t i) { return lookups[i].second; }));
        return {sorted, bags, in.input(std::ssize(lengths), width, matrix)};
    }

    std::vector<int64_t> lengths;
    std::vector<std::pair<int64_t, int64_t>> lookups;  // row, bag
};

constexpr Form table_form{DType::fp32};

// A hot row's gradient is a long sum, and a square has twice its relative error.
Tolerance sum_of_lookups(int64_t terms) { return sum_of(std::max<int64_t>(terms / 2, 1)); }

}  // namespace

void Cases::bags(int64_t count, int64_t mean, int64_t table_rows, int64_t width) {
    const std::string sizes = fmt::format("{} bags of {} from {}", count, mean, shape(table_rows, width));
    const Tolerance long_sum = sum_of_lookups(count * mean);
    declare("pool_rows", sizes, [=](Operands& in) {
        const RandomBags bags(count, mean, table_rows);
        const Tensor table = in.input(table_rows, width, table_form);
        return Call(
            PoolRows{in.output(count, width, matrix), table, bags.rows(in), offsets_of(in, bags.lengths), bags.size()},
            sum_of(2 * mean));
    });
    declare("sort_by_row", sizes, [=](Operands& in) {
        const RandomBags bags(count, mean, table_rows);
        return Call(
            SortByRow{in.output(bags.size(), row_number_words, vector_int32), in.output(bags.size(), 1, vector_int32),
                      bags.rows(in), offsets_of(in, bags.lengths), in.rows_before() + table_rows},
            exact);
    });
    declare("square_row_gradients", sizes, [=](Operands& in) {
        const RowGradients g = RandomBags(count, mean, table_rows).gradients(in, width);
        return Call(SquareRowGradients{in.output(g.size(), 1, vector_fp32), in.output(1, 1, vector_fp32), g}, long_sum);
    });
    declare("add_row_gradients", sizes, [=](Operands& in) {
        const Tensor dtable = in.input(table_rows, width, table_form);
        return Call(AddRowGradients{dtable, RandomBags(count, mean, table_rows).gradients(in, width)}, long_sum);
    });
    for (const bool row_wise : {true, false}) {
        declare("sparse_adagrad", sizes + when(row_wise, ", row-wise"), [=](Operands& in) {
            const Tensor table = in.input(table_rows, width, table_form);
            const Tensor sums = in.input(table_rows, row_wise ? 1 : width, table_form, 0.25, 1);
            const RowGradients g = RandomBags(count, mean, table_rows).gradients(in, width);
            const Tensor squares = row_wise ? in.input(g.size(), 1, vector_fp32, 0.25, 1) : Tensor();
            return Call(SparseAdagrad{table, sums, g, squares, 3, in.given(1, 1, vector_fp32, {0.75F}), 0.5F, eps},
                        long_sum);
        });
    }
}

void Cases::dot_interaction(int64_t rows, int64_t tables, int64_t width) {
    const std::string sizes = fmt::format("{}, {} tables", shape(rows, width), tables);
    const int64_t outputs = width + tables * (tables + 1) / 2;
    declare("dot_interaction", sizes, [=](Operands& in) {
        return Call(DotInteraction{in.output(rows, outputs), in.input(rows, width), in.input(rows, tables * width)},
                    sum_of(width));
    });
    declare("dot_interaction_backward", sizes, [=](Operands& in) {
        return Call(
            DotInteractionBackward{in.output(rows, width), in.output(rows, tables * width), in.input(rows, outputs),
                                   in.input(rows, width), in.input(rows, tables * width)},
            sum_of(tables));
    });
}

void Cases::cross(int64_t rows, int64_t width) {
    declare("cross", shape(rows, width), [=](Operands& in) {
        return Call(
            CrossForward{in.output(rows, width), in.input(rows, width), in.input(rows, width), in.input(rows, width)});
    });
    declare("cross_backward", shape(rows, width), [=](Operands& in) {
        return Call(CrossBackward{in.output(rows, width), in.input(rows, width), in.input(rows, width),
                                  in.input(rows, width), in.input(rows, width)});
    });
}

void Cases::relu(int64_t rows, int64_t width) {
    declare("relu", shape(rows, width), [=](Operands& in) {
        return Call(ReluForward{in.output(rows, width), in.input(rows, width)}, exact);
    });
    declare("relu_backward", shape(rows, width), [=](Operands& in) {
        return Call(ReluBackward{in.output(rows, width), in.input(rows, width), in.input(rows, width)}, exact);
    });
}

void Cases::binary_cross_entropy(int64_t rows, bool gradient, double deviation) {
    declare("binary_cross_entropy", fmt::format("{}{}", rows, when(gradient, ", with gradient")), [=](Operands& in) {
        return Call(BinaryCrossEntropy{in.output(rows, 2, {DType::fp32}),
                                       gradient ? in.output(rows, 1, flat) : Tensor(),
                                       in.input(rows, 1, flat_fp32, deviation), in.input(1, 1, vector),
                                       in.given(rows, 1, flat_fp32, {1, 0, 0}), 0.5F});
    });
}

}  // namespace titanite::bench
