// The parts of a matmul on Hopper: boxes that TMA brings into shared memory, a warpgroup's product of them, and the way
// back for its sums.
#pragma once

#include "kernels/cuda/ptx_sm90.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/cuda/warp_matmul.cuh"

namespace titanite::cuda {

constexpr int warps_in_group = 4;
constexpr int box_side = 64;

// Where a box starts in a matrix with a ragged_map(). Rows from `end` on are another group's.
struct Corner {
    __device__ Corner moved(int down, int right) const { return {row + down, column + right, end}; }
    __device__ bool has_rows() const { return row < end; }

    __device__ int4 in_map() const {
        const int inside = max(0, min(box_side, end - row));
        return {column, far - inside, row + inside, far};
    }

    int row;
    int column;
    int end;
};

// An operand's box at `line` of the result's rows (for a) or columns (for b), and at k of the depth.
template <bool depth_down>
__device__ int4 box_at(const Corner& corner, int line, int k) {
    return (depth_down ? corner.moved(k, line) : corner.moved(line, k)).in_map();
}

struct alignas(1024) Box {
    Bf16 values[box_side * box_side];
};

// 64 of the depth, for 128 x 256 of the result. Each of two warpgroups has one box of a, and both use all of b.
struct Stage {
    static constexpr int warpgroups = 2;
    static constexpr int boxes_across = 4;
    static constexpr int columns = boxes_across * box_side;

    Box a[warpgroups];
    Box b[boxes_across];
};

// A warp's share of its warpgroup's 64 x 256.
using WarpgroupSums = Sums<box_side / warps_in_group, Stage::columns>;

// How wgmma finds 16 of the depth, from k on, in neighbouring boxes. Its fields count in 16 bytes.
template <bool depth_down>
__device__ uint64_t descriptor(const Box* boxes, int k) {
    constexpr uint64_t swizzle_of_128_bytes = 1;
    constexpr uint64_t to_next_8_rows = 8 * box_row_bytes / 16;
    constexpr uint64_t to_next_64_columns = sizeof(Box) / 16;  // which only an operand with its depth down has
    const uint32_t start = shared_address(boxes) % (1 << 18) / 16 + (depth_down ? k * box_row_bytes : k * 2) / 16;
    return swizzle_of_128_bytes << 62 | to_next_8_rows << 32 | to_next_64_columns << 16 | start;
}

// Starts sums = a warpgroup's part of the stage's matmul, or with `add` sums += it, as one group of wgmmas.
template <MatmulForm form>
__device__ __forceinline__ void start_matmul(WarpgroupSums& sums, const Stage& stage, int warpgroup, bool add) {
    constexpr bool a_down = form == MatmulForm::at_b;
    constexpr bool b_down = form != MatmulForm::a_bt;
    fence_wgmma();
#pragma unroll
    for (int k = 0; k < box_side; k += 16) {
        wgmma<a_down, b_down>(sums.values[0], descriptor<a_down>(&stage.a[warpgroup], k),
                              descriptor<b_down>(stage.b, k), add || k > 0);
    }
    commit_wgmmas();
}

// Slots that one side fills and the other empties, in turn. Each side counts its turns, and so knows the slot, and from
// the lap which phase of its barrier to wait for.
template <int slots>
struct Ring {
    __device__ void init(int readers, int writers = 1) {
        for (int slot = 0; slot < slots; slot++) {
            init_barrier(filled[slot], writers);
            init_barrier(emptied[slot], readers);
        }
    }

    __device__ Mbarrier& full(unsigned turn) { return filled[turn % slots]; }
    __device__ Mbarrier& empty(unsigned turn) { return emptied[turn % slots]; }
    __device__ void wait_until_full(unsigned turn) { wait_for_phase(full(turn), turn / slots % 2); }
    __device__ void wait_until_empty(unsigned turn) { wait_for_phase(empty(turn), 1 - turn / slots % 2); }

    Mbarrier filled[slots];
    Mbarrier emptied[slots];
};

// A warp's sums leave by way of these, a box of its 16 rows at a time. It fills one while TMA reads another.
struct alignas(1024) Outbox {
    static constexpr int rows = box_side / warps_in_group;
    static constexpr int count = 2;

    // Lane 0 must wait_stores<0>() before the block ends.
    template <class Out>
    __device__ __forceinline__ void send(WarpgroupSums& sums, const CUtensorMap& map, const Corner& corner, bool add) {
        send_values<Out, Stage::columns>([&](int r, int c) { return sums.own(r, c); }, map, corner, add);
    }

    // Likewise `width` columns of value(r, c), where r and c count a thread's own rows and columns.
    template <class Out, int width, class Value>
    __device__ __forceinline__ void send_values(const Value& value, const CUtensorMap& map, const Corner& corner,
                                                bool add) {
        constexpr int columns = box_row_bytes / sizeof(Out);
        static_assert(width / columns % count == 0);  // so that the next call starts with the first box
#pragma unroll
        for (int part = 0; part < width / columns; part++) {
            if (lane() == 0) wait_stores<count - 1>();
            __syncwarp();
#pragma unroll
            for (int c = 0; c < columns / 4; c += 2) {
#pragma unroll
                for (int r = 0; r < WarpgroupSums::own_rows; r++) {
                    const int own = part * columns / 4 + c;
                    const int swizzled = (WarpgroupSums::column(c) * sizeof(Out)) ^ (lane() / 4 * 16);
                    store(reinterpret_cast<Out*>(&boxes[part % count][WarpgroupSums::row(r)][swizzled]),
                          Vec<2>{{value(r, own), value(r, own + 1)}});
                }
            }
            fence_proxy();
            __syncwarp();
            if (lane() == 0) store_box(map, corner.moved(0, part * columns).in_map(), boxes[part % count], add);
        }
    }

    std::byte boxes[count][rows][box_row_bytes];
};

}  // namespace titanite::cuda
