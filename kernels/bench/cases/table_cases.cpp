// The cases of rows.h and patches.h, which look rows up in tables.
#include "kernels/bench/cases/common.h"
#include "kernels/patches.h"
#include "kernels/rows.h"

namespace titanite::bench {

void Cases::embedding(int64_t rows, int64_t table_rows, int64_t width) {
    const std::string sizes = fmt::format("{} of {}", rows, shape(table_rows, width));
    // A few ids are frequent, as in text. Image tokens have none, and the last id is the padding.
    const auto ids = [=](Operands& in) {
        const Random random = in.random();
        return in.given(rows, 1, vector_int32, tabulate(rows, [&](int64_t i) -> int64_t {
                            if (i % 16 == 5) return -1;
                            const int64_t choices = i % 4 == 3 ? std::min<int64_t>(table_rows, 16) : table_rows;
                            return in.rows_before() + table_rows - 1 - static_cast<int64_t>(random.bits(i) % choices);
                        }));
    };
    declare("gather_rows", sizes, [=](Operands& in) {
        const Tensor table = in.input(table_rows, width);
        return Call(GatherRows{in.output(rows, width, matrix), table, ids(in)}, exact);
    });
    declare("embedding_backward", sizes, [=](Operands& in) {
        const Tensor dtable = in.input(table_rows, width, {DType::fp32});
        const auto padding = static_cast<int32_t>(table_rows > 1 ? dtable.rows() - 1 : -1);
        return Call(EmbeddingBackward{dtable, in.input(rows, width, matrix), ids(in), padding}, sum_of(rows / 4));
    });
}

void Cases::add_to_rows(int64_t rows, int64_t table_rows, int64_t width) {
    declare("add_to_rows", fmt::format("{} of {}", rows, shape(table_rows, width)), [=](Operands& in) {
        Values places = shuffled(in.random(), table_rows);
        for (float& place : places) place += in.rows_before();
        const Tensor table = in.input(table_rows, width);
        return Call(AddToRows{table, in.input(rows, width, matrix), in.given(rows, 1, vector_int32, places)});
    });
}

void Cases::normalize_pixels(int64_t rows, int64_t width) {
    declare("normalize_pixels", shape(rows, width), [=](Operands& in) {
        const Values bytes = tabulate(4099, [random = in.random()](int64_t i) { return random.bits(i) % 256; });
        return Call(NormalizePixels{in.output(rows, width),
                                    in.given(rows, width, {DType::uint8, true}, bytes),
                                    {0.007F, 0.008F, 0.009F},
                                    {-0.9F, -1.0F, -1.1F}});
    });
}

void Cases::positions(const std::vector<std::pair<int, int>>& grids, int64_t side, int64_t width) {
    Values places;
    for (const auto& [rows, columns] : grids) {
        for (int i = 0; i < rows * columns; i++) {
            for (const int number : {i / columns, i % columns, rows, columns}) places.push_back(number);
        }
    }
    const int64_t patches = std::ssize(places) / 4;
    const std::string sizes = shape(patches, width) + fmt::format(", table of {0} x {0}", side);
    declare("add_positions", sizes, [=](Operands& in) {
        const Tensor table = in.input(side * side, width, matrix);
        return Call(AddPositions{in.input(patches, width), table, in.given(patches, 4, indices, places), side});
    });
    declare("positions_backward", sizes, [=](Operands& in) {
        const Tensor dtable = in.input(side * side, width, matrix_fp32);
        return Call(PositionsBackward{dtable, in.input(patches, width), in.given(patches, 4, indices, places), side},
                    sum_of(4 * patches / (side * side)));
    });
}

}  // namespace titanite::bench
