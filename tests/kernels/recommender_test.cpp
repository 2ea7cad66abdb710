// The recommender's kernels, against finite differences and plain loops.
#include "kernels/bags.h"
#include "kernels/binary_cross_entropy.h"
#include "kernels/interaction.h"
#include "tests/support/tensors.h"

namespace titanite::test {

TEST_CASE_FIXTURE(KernelTest, "gradient: the dot interaction, the cross layer and binary cross-entropy") {
    const Tensor dense = random(2, 5), pooled = random(2, 15), products = output(2, 11), dproducts = random(2, 11);
    const Tensor ddense = output(2, 5), dpooled = output(2, 15);
    run(DotInteractionBackward{ddense, dpooled, dproducts, dense, pooled});
    const auto dot = [&] { return run(DotInteraction{products, dense, pooled}), products; };
    check_gradient(ddense, dense, dproducts, dot);
    check_gradient(dpooled, pooled, dproducts, dot);

    const Tensor x0 = random(2, 5), u = random(2, 5), y = output(2, 5), dy = random(2, 5);
    const Tensor du = output(2, 5), dx0 = zeros(2, 5);
    run(CrossBackward{du, dx0, dy, x0, u});
    const auto cross = [&] { return run(CrossForward{y, x0, u, dense}), y; };
    check_gradient(du, u, dy, cross);
    check_gradient(dx0, x0, dy, cross);

    const Tensor logits = from({-200, -1, 0.5, 200}, 4), dlogits = output(4), scores = output(4, 2);
    const BinaryCrossEntropy loss{scores, dlogits, logits, from({0.25}, 1), from({1, 0, 1, 1}, 4), 1};
    run(loss);
    check_gradient(clone(dlogits), logits, from({1, 1, 1, 1}, 4),
                   [&] { return run(loss), scores.slice_columns(0, 1); });
}

TEST_CASE_FIXTURE(KernelTest, "bags: sorting by row is stable, over several threads, passes and both words of a row") {
    const Random draw(0, "rows");
    constexpr int64_t size = 20'000, table_rows = int64_t{1} << 37;
    std::vector<std::pair<int64_t, int32_t>> expected;
    std::vector<int32_t> offsets;
    const Tensor rows = device->empty(DType::int32, size, row_number_words);
    for (int32_t i = 0; i < size; i++) {
        if (i % 4 == 0) offsets.push_back(i);
        row_numbers(rows)[i] = static_cast<int64_t>(draw.bits(draw.bits(i) % 3000) % table_rows);
        expected.emplace_back(row_numbers(rows)[i], i / 4);
    }
    offsets.push_back(size);
    std::ranges::sort(expected);
    const Tensor sorted = device->empty_like(rows), bags = device->empty(DType::int32, size);
    run(SortByRow{sorted, bags, rows, indices(offsets), table_rows});
    std::vector<std::pair<int64_t, int32_t>> actual(size);
    for (int64_t i = 0; i < size; i++) actual[i] = {row_numbers(sorted)[i], bags.data<int32_t>()[i]};
    CHECK(actual == expected);
}

TEST_CASE_FIXTURE(KernelTest, "bags: a hot row that spans the threads' ranges is updated once, with its whole sum") {
    constexpr int32_t size = 3000;
    constexpr int64_t width = 72;
    std::vector<int32_t> rows(2 * size), bags(size);
    for (int32_t i = 0; i < size; i++) {
        rows[2 * i] = i < 5 ? 0 : i < size - 1 ? 2 : 3;
        bags[i] = i % 2;
    }
    std::vector<float> dy(2 * width, 1);
    std::fill_n(dy.begin(), width, 3);
    const RowGradients g{indices(rows, row_number_words), indices(bags), from(dy, 2, width)};
    const Tensor squares = output(size), total = output(1), table = zeros(4, width), sums = zeros(4);
    run(SquareRowGradients{squares, total, g});
    run(SparseAdagrad{table, sums, g, squares, width, from({0.5}, 1), 0.25, 0});
    const double hot = 2.0 * (size - 6);
    check_close(total, std::vector{width * (11 * 11 + hot * hot + 1)}, 1e-6);
    CHECK(values(sums) == std::vector<float>{30.25, 0, static_cast<float>(hot * hot / 4), 0.25});
    check_close(table.slice_columns(width - 1, 1), {-0.25, 0, -0.25, -0.25}, 1e-6);
}

}  // namespace titanite::test
