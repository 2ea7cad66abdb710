// A thread takes a range of bags, or of the sorted look-ups. The latency of memory is the limit, since rows lie
// anywhere in a large table, so each is asked for well before its turn.
#include "kernels/bags.h"

#include <array>
#include <numeric>

#include "kernels/cpu/math.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/vector.h"

namespace titanite {
namespace {

constexpr int64_t lookups_ahead = 16;
constexpr int most_digit_bits = 12;  // a pass then writes to few enough places for the cache to hold them

// A tensor's rows, without the check that Tensor::row() makes of each.
template <class T>
struct RowsOf {
    explicit RowsOf(const Tensor& tensor) : data(tensor.data<T>()), stride(tensor.stride()) {}
    T* operator[](int64_t row) const { return data + row * stride; }

    T* data;
    int64_t stride;
};

// sum = the sum of row_at(i) for i from `first` up to `end`. A few vectors at a time stay in registers.
template <class RowAt>
[[gnu::always_inline]] inline void add_up_rows(float* sum, int64_t width, int64_t first, int64_t end,
                                               const RowAt& row_at) {
    constexpr int64_t band = 64;
    int64_t column = 0;
    for (; column + band <= width; column += band) {
        float part[band] = {};
        for (int64_t i = first; i < end; i++) cpu::add_scaled(part, row_at(i) + column, 1, band);
        std::copy_n(part, band, sum + column);
    }
    if (column == width) return;
    std::fill(sum + column, sum + width, 0.0F);
    for (int64_t i = first; i < end; i++) cpu::add_scaled(sum + column, row_at(i) + column, 1, width - column);
}

struct Lookups {
    int64_t* rows;
    int32_t* bags;
};

// One pass of the sort. Each part of the list counts its digits, and so knows where its look-ups go.
void sort_by_digit(Lookups to, Lookups from, int64_t size, int shift, int bits) {
    const Cuts parts = Cuts::even(size, size < 16384 ? 1 : omp_get_max_threads());
    const int64_t digits = int64_t{1} << bits;
    std::vector<int32_t> places(parts.size() * digits);
    const auto for_each_lookup = [&](const auto& body) {
        cpu::parallel_for(parts.size(), [&](int64_t part) {
            const Extent mine = parts[static_cast<int>(part)];
            int32_t* my_places = &places[part * digits];
            for (int64_t i = mine.first; i < mine.end(); i++) body(i, my_places[from.rows[i] >> shift & (digits - 1)]);
        });
    };
    for_each_lookup([](int64_t /*i*/, int32_t& count) { count++; });
    int32_t before = 0;
    for (int64_t digit = 0; digit < digits; digit++) {
        for (int part = 0; part < parts.size(); part++) before += std::exchange(places[part * digits + digit], before);
    }
    for_each_lookup([=](int64_t i, int32_t& place) {
        to.rows[place] = from.rows[i];
        to.bags[place++] = from.bags[i];
    });
}

// Calls use(range, first look-up, row, g[row]) for each row, which belongs to the range that has its first look-up.
// That row of `table` and of `sums`, where they are present, is in the cache by then.
template <class Use>
void for_each_row_gradient(const RowGradients& g, const Tensor& table, const Tensor& sums, const Use& use) {
    const RowsOf<float> weights(table), state(sums);
    const int64_t table_width = table.columns(), state_width = sums.columns();
    const int64_t* rows = row_numbers(g.sorted);
    const int32_t* bags = g.bags.data<int32_t>();
    const int64_t size = g.size();
    const int64_t width = g.dy.columns();
    const cpu::Ranges ranges(size, width);
    with_float_type(g.dy.dtype(), [&]<class T>(T) {
        const RowsOf<T> dy(g.dy);
        cpu::parallel_for(ranges.size(), [&](int64_t range) {
            thread_local cpu::Scratch scratch;
            float* sum = scratch.get(width);
            int64_t first = ranges.first(range);
            if (first > 0) first = std::upper_bound(rows + first, rows + size, rows[first - 1]) - rows;
            for (int64_t end = first; first < ranges.end(range); first = end) {
                while (end < size && rows[end] == rows[first]) end++;
                add_up_rows(sum, width, first, end, [&](int64_t i) {
                    const int64_t later = std::min(i + lookups_ahead, size - 1);
                    cpu::prefetch(dy[bags[later]], width);
                    cpu::prefetch(weights[rows[later]], table_width);
                    cpu::prefetch(state[rows[later]], state_width);
                    return dy[bags[i]];
                });
                use(range, first, rows[first], sum);
            }
        });
    });
}

}  // namespace

void PoolRows::cpu() const {
    const int64_t* numbers = row_numbers(rows);
    const int32_t* starts = offsets.data<int32_t>();
    const RowsOf<float> weights(table);
    const int64_t width = out.columns();
    with_float_type(out.dtype(), [&]<class T>(T) {
        const RowsOf<T> pooled(out);
        cpu::parallel_ranges(out.rows(), width, [&](int64_t first, int64_t end) {
            thread_local cpu::Scratch scratch;
            float* sum = scratch.get(width);
            const int64_t last = starts[end] - 1;
            for (int64_t bag = first; bag < end; bag++) {
                add_up_rows(sum, width, starts[bag], starts[bag + 1], [&](int64_t i) {
                    cpu::prefetch(weights[numbers[std::min(i + lookups_ahead, last)]], width);
                    return weights[numbers[i]];
                });
                cpu::convert(pooled[bag], sum, width);
            }
        });
    });
}

// The passes go back and forth between the result and a spare list, and start where they must to end in the result.
void SortByRow::cpu() const {
    const int64_t size = bags.size();
    thread_local std::vector<int64_t> spare_rows;
    thread_local std::vector<int32_t> spare_bags;
    spare_rows.resize(std::max(size, std::ssize(spare_rows)));
    spare_bags.resize(spare_rows.size());
    const std::array<Lookups, 2> lists{
        {{row_numbers(sorted), bags.data<int32_t>()}, {spare_rows.data(), spare_bags.data()}}};

    const auto passes = static_cast<int>(divide_up(bits(), most_digit_bits));
    const auto digit_bits = static_cast<int>(divide_up(bits(), passes));
    Lookups from{row_numbers(rows), lists[passes % 2].bags};
    const int32_t* starts = offsets.data<int32_t>();
    cpu::parallel_rows(offsets.size() - 1, 1, [&](int64_t bag) {
        std::fill(from.bags + starts[bag], from.bags + starts[bag + 1], static_cast<int32_t>(bag));
    });
    for (int pass = 0; pass < passes; pass++) {
        const Lookups to = lists[(passes - 1 - pass) % 2];
        sort_by_digit(to, std::exchange(from, to), size, pass * digit_bits, digit_bits);
    }
}

void SquareRowGradients::cpu() const {
    float* of_row = squares.data<float>();
    const int64_t width = g.dy.columns();
    std::fill_n(of_row, g.size(), 0.0F);
    struct alignas(64) Total {  // a cache line each
        double value = 0;
    };
    std::array<Total, cpu::Ranges::most> totals;
    for_each_row_gradient(g, {}, {}, [&](int64_t range, int64_t first, int64_t /*row*/, const float* sum) {
        totals[range].value += of_row[first] = cpu::dot(sum, sum, width);
    });
    double all = 0;
    for (const Total& part : totals) all += part.value;
    *total.data<float>() = static_cast<float>(all);
}

void AddRowGradients::cpu() const {
    const RowsOf<float> out(dtable);
    for_each_row_gradient(g, dtable, {}, [&](int64_t /*range*/, int64_t /*first*/, int64_t row, const float* sum) {
        cpu::add_scaled(out[row], sum, 1, dtable.columns());
    });
}

void SparseAdagrad::cpu() const {
    const float factor = *clip.data<float>();
    if (std::isnan(factor)) return;
    const RowsOf<float> weights(table);
    const RowsOf<float> state(sums);
    const float* row_squares = squares.data<float>();
    const int64_t width = table.columns();
    const bool is_row_wise = static_cast<bool>(squares);
    for_each_row_gradient(g, table, sums, [&](int64_t /*range*/, int64_t first, int64_t row, const float* sum) {
        float* weight = weights[row];
        float* square = state[row];
        if (is_row_wise) {
            *square += factor * factor * row_squares[first] / static_cast<float>(row_width);
            return cpu::add_scaled(weight, sum, -lr * factor / (std::sqrt(*square) + eps), width);
        }
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            const float clipped = factor * sum[i];
            square[i] += clipped * clipped;
            weight[i] -= lr * clipped / (std::sqrt(square[i]) + eps);
        }
    });
}

}  // namespace titanite
