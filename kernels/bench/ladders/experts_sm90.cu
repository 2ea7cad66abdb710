// The experts' forward matmul on Hopper, in bf16: out = a bᵀ, with a matrix b for each group of a's rows.
//
// The tensor cores can do 128 x 256 x 64 in about half a microsecond, which is less than one load takes to arrive. So
// the ladder is about never letting them wait.
//
// 1. mma, in kernels/cuda/grouped_matmul.cu. Threads copy slices to shared memory, and warps load them into registers
// to multiply them. All those instructions compete with mma.sync, which even alone reaches under 2/3 of the peak.
#include "kernels/bench/ladders/rungs.h"
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/warpgroup_matmul.cuh"

namespace titanite::bench {
namespace {

using namespace cuda;

constexpr int tile_rows = Stage::warpgroups * box_side;
constexpr int multiplying_warps = Stage::warpgroups * warps_in_group;

struct OutTile {
    Corner a;
    Corner b;
    Corner out;  // without rows for a spare number
};

struct Experts {
    explicit Experts(const GroupedMatmul& op)
        : a_map(ragged_map(op.a, box_side)),
          b_map(ragged_map(op.b, box_side)),
          out_map(ragged_map(op.out, Outbox::rows)),
          out(op.out),
          offsets(op.offsets.data<int32_t>()),
          count(static_cast<int>(op.experts())),
          depth(static_cast<int>(op.a.columns())),
          across(static_cast<int>(divide_up(op.out.columns(), Stage::columns))),
          tiles(static_cast<int>(count_group_tiles(op.a.rows(), count, tile_rows)) * across) {}

    __device__ OutTile tile(unsigned number) const {
        const auto [expert, row] = find_group_tile(offsets, count, tile_rows, static_cast<int>(number / across));
        if (row >= offsets[expert + 1] - offsets[expert]) return {};
        const auto width = static_cast<int>(out.columns);
        const auto column = static_cast<int>(number % across * Stage::columns);
        const Corner rows{offsets[expert] + row, 0, offsets[expert + 1]};
        return {rows, {expert * width + column, 0, (expert + 1) * width}, rows.moved(0, column)};
    }

    __device__ void load(Stage& stage, const OutTile& at, int k, Mbarrier& full) const {
        arrive_expecting(0, full, sizeof(Stage));
        for (int i = 0; i < Stage::warpgroups; i++)
            load_box(&stage.a[i], a_map, box_at<false>(at.a, i * box_side, k), full);
        for (int i = 0; i < Stage::boxes_across; i++)
            load_box(&stage.b[i], b_map, box_at<false>(at.b, i * box_side, k), full);
    }

    __device__ __forceinline__ void write(WarpgroupSums& sums, const Corner& at) const {
        sums.write(window(out, at.row, at.end - at.row, at.column, static_cast<int>(out.columns) - at.column));
    }

    CUtensorMap a_map;
    CUtensorMap b_map;
    CUtensorMap out_map;
    Matrix<Bf16> out;
    const int32_t* offsets;
    int count;
    int depth;
    int across;
    int tiles;
};

struct OneStage {
    Stage stage;
    Mbarrier full;
};

// 2. wgmma. One thread has TMA load a stage, and two warpgroups multiply it where it lies. Hardly any instructions are
// left, but loading and multiplying take turns.
__global__ void __launch_bounds__(multiplying_warps* warp_size, 1)
    one_stage_kernel(const __grid_constant__ Experts experts) {
    if constexpr (compiling_for_sm90) {
        OneStage& shared = *static_cast<OneStage*>(swizzled_shared());
        const OutTile tile = experts.tile(blockIdx.x);
        if (!tile.out.has_rows()) return;
        if (threadIdx.x == 0) init_barrier(shared.full, 1);
        WarpgroupSums sums;
        for (int k = 0; k < experts.depth; k += box_side) {
            __syncthreads();  // no warp still reads the stage
            if (threadIdx.x == 0) experts.load(shared.stage, tile, k, shared.full);
            wait_for_phase(shared.full, k / box_side % 2);
            start_matmul<MatmulForm::a_bt>(sums, shared.stage, warp() / warps_in_group, k > 0);
            wait_wgmmas<0>(sums.values[0]);
        }
        experts.write(sums, tile.out.moved(warp() * Outbox::rows, 0));
    }
}

struct FourStages {
    static constexpr int stages = 4;

    Stage stage[stages];
    Outbox outbox[multiplying_warps];
    Ring<stages> ring;
};

// 3. ring. One more warp does nothing but load, up to four stages ahead, and mbarriers take the place of
// __syncthreads(). The tensor cores now wait only at a tile's two ends, but there the ring must fill and drain.
//
// 4. persistent. The same kernel, with one block for each multiprocessor, which takes tile after tile. The next tile's
// stages arrive while this one's sums are written. That writing is slow: a warp's store has 16 bytes for each of 8
// rows.
//
// 5. outbox. The sums go to shared memory, and TMA stores whole rows from there while the warps go on multiplying. What
// is left is the L2 cache, from which each block loads 48 KiB for each stage.
template <bool by_outbox>
__global__ void __launch_bounds__((multiplying_warps + 1) * warp_size, 1)
    ring_kernel(const __grid_constant__ Experts experts) {
    if constexpr (compiling_for_sm90) {
        FourStages& shared = *static_cast<FourStages*>(swizzled_shared());
        if (threadIdx.x == 0) shared.ring.init(multiplying_warps);
        __syncthreads();
        const int own_warp = __shfl_sync(all_lanes, warp(), 0);
        const auto release = [&](unsigned turn) {
            if (lane() == 0) arrive(0, shared.ring.empty(turn));
        };
        WarpgroupSums sums;
        for (unsigned number = blockIdx.x, turn = 0; static_cast<int>(number) < experts.tiles; number += gridDim.x) {
            const OutTile tile = experts.tile(number);
            if (!tile.out.has_rows()) continue;
            if (own_warp == multiplying_warps) {
                for (int k = 0; k < experts.depth && lane() == 0; k += box_side, turn++) {
                    shared.ring.wait_until_empty(turn);
                    experts.load(shared.stage[turn % shared.stages], tile, k, shared.ring.full(turn));
                }
                continue;
            }
            for (int k = 0; k < experts.depth; k += box_side, turn++) {
                shared.ring.wait_until_full(turn);
                start_matmul<MatmulForm::a_bt>(sums, shared.stage[turn % shared.stages], own_warp / warps_in_group,
                                               k > 0);
                wait_wgmmas<1>(sums.values[0]);
                if (k > 0) release(turn - 1);
            }
            wait_wgmmas<0>(sums.values[0]);
            release(turn - 1);
            const Corner corner = tile.out.moved(own_warp * Outbox::rows, 0);
            if constexpr (by_outbox) {
                shared.outbox[own_warp].send<Bf16>(sums, experts.out_map, corner, false);
            } else {
                experts.write(sums, corner);
            }
        }
        wait_stores<0>();
    }
}

// 6. product, in kernels/cuda/grouped_matmul_sm90.cu. Two blocks form a cluster, and each loads half of b for both.

template <bool thin>
void run_sm80(Gpu& gpu, const GroupedMatmul& op) {
    grouped_matmul_sm80(gpu, op, thin);
}

template <int cluster_blocks>
void run_sm90(Gpu& gpu, const GroupedMatmul& op) {
    grouped_matmul_sm90(gpu, op, cluster_blocks);
}

void run_wgmma(Gpu& gpu, const GroupedMatmul& op) {
    const Experts experts(op);
    launch<one_stage_kernel>(gpu, {experts.tiles, multiplying_warps * warp_size, sizeof(OneStage)}, experts);
}

template <bool persistent, bool by_outbox>
void run_ring(Gpu& gpu, const GroupedMatmul& op) {
    const Experts experts(op);
    const int blocks = persistent ? gpu.facts().multiprocessors : experts.tiles;
    launch<ring_kernel<by_outbox>>(gpu, {blocks, (multiplying_warps + 1) * warp_size, sizeof(FourStages)}, experts);
}

}  // namespace

Rungs<GroupedMatmul> experts_sm90_rungs() {
    if (!is_built_for_sm90()) return {};
    return {{.name = "mma", .idea = "sm_80's instructions", .cuda = run_sm80<false>},
            {.name = "wgmma", .idea = "TMA loads, and warpgroups multiply from shared memory", .cuda = run_wgmma},
            {.name = "ring", .idea = "a producer warp loads four stages ahead", .cuda = run_ring<false, false>},
            {.name = "persistent", .idea = "a block takes tile after tile", .cuda = run_ring<true, false>},
            {.name = "outbox", .idea = "TMA stores the sums", .cuda = run_ring<true, true>},
            {.name = "product", .idea = "two blocks share their loads of b"}};
}

Rungs<GroupedMatmul> experts_tilings() {
    Rungs<GroupedMatmul> tilings{{.name = "128x128x64", .idea = "sm_80's kernel", .cuda = run_sm80<false>},
                                 {.name = "128x128x32", .idea = "in less shared memory", .cuda = run_sm80<true>}};
    if (!is_built_for_sm90()) return tilings;
    tilings.push_back({.name = "128x256x64", .idea = "Hopper's kernel, in single blocks", .cuda = run_sm90<1>});
    tilings.push_back({.name = "256x256x64", .idea = "in clusters of two", .cuda = run_sm90<2>});
    tilings.push_back({.name = "512x256x64", .idea = "in clusters of four", .cuda = run_sm90<4>});
    return tilings;
}

}  // namespace titanite::bench
