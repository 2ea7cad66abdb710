// SortByRow. For each digit, from the lowest: every tile of the list counts its look-ups with each value, a scan turns
// the counts into places, and every tile moves its look-ups there. They keep their order, so the result is unique.
// The scattered writes of the move are the limit.
#include "kernels/bags.h"
#include "kernels/cuda/reduce.cuh"

namespace titanite {
namespace {

using namespace cuda;

constexpr int digit_values = 1 << SortByRow::gpu_digit_bits;
constexpr int tile = SortByRow::gpu_tile;

struct Lookups {
    int64_t* rows;
    int32_t* bags;
};

// The sum of this lane's value and those of the lanes before it.
__device__ int running_sum(int value) {
    for (int distance = 1; distance < warp_size; distance *= 2) {
        const int earlier = __shfl_up_sync(all_lanes, value, distance);
        value += lane() >= distance ? earlier : 0;
    }
    return value;
}

// A thread owns a look-up, and searches for the last bag that starts at or before it.
__global__ void find_bags_kernel(int32_t* bags, const int32_t* offsets, int64_t bag_count, int size) {
    if (thread_index() >= size) return;
    int64_t low = 0;
    for (int64_t high = bag_count; high - low > 1;) {
        const int64_t middle = (low + high) / 2;
        (offsets[middle] <= thread_index() ? low : high) = middle;
    }
    bags[thread_index()] = static_cast<int32_t>(low);
}

// A block is one warp, and owns a tile. Calls visit(look-up, next[its digit]++) for each of its look-ups in order.
template <class Visit>
__device__ void deal_tile(int* next, const int64_t* rows, int size, int shift, const Visit& visit) {
    const int end = min(static_cast<int>(blockIdx.x + 1) * tile, size);
    for (int first = static_cast<int>(blockIdx.x) * tile; first < end; first += warp_size) {
        const int i = first + lane();
        const int digit = i < end ? static_cast<int>(rows[i] >> shift) & (digit_values - 1) : digit_values;
        const unsigned same = __match_any_sync(all_lanes, digit);
        const int before = __popc(same & ((1U << lane()) - 1));
        __syncwarp();
        if (i < end) visit(i, next[digit] + before);
        __syncwarp();
        if (i < end && before == 0) next[digit] += __popc(same);
    }
    __syncwarp();
}

// counts is (digit_values, tiles).
__global__ void count_digits_kernel(Matrix<int32_t> counts, const int64_t* rows, int size, int shift) {
    auto* next = static_cast<int*>(dynamic_shared());
    for (int digit = lane(); digit < digit_values; digit += warp_size) next[digit] = 0;
    deal_tile(next, rows, size, shift, [](int /*i*/, int /*place*/) {});
    for (int digit = lane(); digit < digit_values; digit += warp_size) counts[digit][blockIdx.x] = next[digit];
}

// A warp owns a digit, and replaces each tile's count by the sum of those before it.
__global__ void scan_counts_kernel(Matrix<int32_t> counts, int32_t* totals) {
    const int64_t digit = thread_index() / warp_size;
    int before = 0;
    for (int64_t first = 0; first < counts.columns; first += warp_size) {
        const bool is_tile = first + lane() < counts.columns;
        const int count = is_tile ? counts[digit][first + lane()] : 0;
        const int sum = before + running_sum(count);
        if (is_tile) counts[digit][first + lane()] = sum - count;
        before = __shfl_sync(all_lanes, sum, warp_size - 1);
    }
    if (lane() == 0) totals[digit] = before;
}

__global__ void move_lookups_kernel(Lookups to, Lookups from, Matrix<const int32_t> counts, const int32_t* totals,
                                    int size, int shift) {
    auto* next = static_cast<int*>(dynamic_shared());
    int before = 0;
    for (int digit = lane(); digit < digit_values; digit += warp_size) {
        const int sum = before + running_sum(totals[digit]);
        next[digit] = sum - totals[digit] + counts[digit][blockIdx.x];
        before = __shfl_sync(all_lanes, sum, warp_size - 1);
    }
    deal_tile(next, from.rows, size, shift, [&](int i, int place) {
        to.rows[place] = from.rows[i];
        to.bags[place] = from.bags[i];
    });
}

}  // namespace

// The passes go back and forth between the result and a spare list, and start where they must to end in the result.
void SortByRow::cuda(Gpu& gpu) const {
    const auto size = static_cast<int>(bags.size());
    if (size == 0) return;
    const Shape tiles{divide_up(size, tile), warp_size, digit_values * sizeof(int)};
    const Tensor scratch = gpu.scratch(DType::int32, gpu_scratch_words());
    int64_t taken = 0;
    const auto take = [&](int64_t count, int64_t columns) {
        return scratch.slice_rows(std::exchange(taken, taken + count * columns), count * columns)
            .reshape(count, columns);
    };
    const std::array<Lookups, 2> lists{{{row_numbers(sorted), bags.data<int32_t>()},
                                        {row_numbers(take(size, row_number_words)), take(size, 1).data<int32_t>()}}};
    const Tensor counts = take(digit_values, tiles.blocks);
    int32_t* totals = take(digit_values, 1).data<int32_t>();

    Lookups from{row_numbers(rows), lists[gpu_passes() % 2].bags};
    launch<find_bags_kernel>(gpu, one_thread_each(size), from.bags, offsets.data<int32_t>(), offsets.size() - 1, size);
    for (int pass = 0; pass < gpu_passes(); pass++) {
        const Lookups to = lists[(gpu_passes() - 1 - pass) % 2];
        const int shift = pass * gpu_digit_bits;
        launch<count_digits_kernel>(gpu, tiles, counts, from.rows, size, shift);
        launch<scan_counts_kernel>(gpu, one_thread_each(int64_t{digit_values} * warp_size), counts, totals);
        launch<move_lookups_kernel>(gpu, tiles, to, from, counts, totals, size, shift);
        from = to;
    }
}

}  // namespace titanite
