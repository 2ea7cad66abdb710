// What grouped_matmul_sm90.cu does differently for ExpertGateUp: how a stage gets its rows of a, and what becomes of
// the sums. A job is 128 columns of gate beside the same 128 of up, so each thread has both halves of its pairs.
#pragma once

#include "kernels/cuda/round.cuh"
#include "kernels/cuda/warpgroup_matmul.cuh"

namespace titanite::cuda {

struct Fusion {
    static constexpr int columns = Stage::columns / 2;

    CUtensorMap gate;
    CUtensorMap up;
    CUtensorMap hidden;
    const Bf16* x;
    int64_t stride;  // of x
    int width;
    const int32_t* row_tokens;
    const float* row_weights;
    bool wants_gate_up;
    bool wants_hidden;
};

// TMA cannot gather rows, so a warp's lanes copy them, four rows at a time, to where its swizzle would have put them.
struct Gatherer {
    static constexpr int chunk = 16 / sizeof(Bf16);
    static constexpr int lanes_in_row = box_side / chunk;
    static constexpr int rounds = box_side * lanes_in_row / warp_size;  // for one box

    __device__ static int line(int round) { return (round * warp_size + lane()) / lanes_in_row; }

    __device__ __forceinline__ void find_tokens(const Fusion& fusion, int box, const Corner& rows) {
#pragma unroll
        for (int round = 0; round < rounds; round++) {
            const Corner mine = rows.moved(line(round), 0);
            tokens[box][round] = mine.has_rows() ? fusion.row_tokens[mine.row] : -1;
        }
    }

    // As one group of copies. What lies beyond the expert's rows or the depth becomes zeros.
    __device__ __forceinline__ void start(const Fusion& fusion, Stage& stage, int k) const {
        const int column = k + lane() % lanes_in_row * chunk;
#pragma unroll
        for (int box = 0; box < Stage::warpgroups; box++) {
#pragma unroll
            for (int round = 0; round < rounds; round++) {
                const int token = tokens[box][round];
                const bool inside = token >= 0 && column < fusion.width;
                const int swizzled = (lane() ^ line(round)) % lanes_in_row * chunk;
                copy_async(&stage.a[box].values[line(round) * box_side + swizzled],
                           fusion.x + (inside ? token * fusion.stride + column : 0), inside ? 16 : 0);
            }
        }
        commit_copies();
    }

    // Tells the consumers of the group before the newest `pending`.
    template <int pending>
    __device__ static void announce(Mbarrier& full) {
        wait_copies<pending>();
        fence_proxy();
        __syncwarp();
        if (lane() == 0) arrive(block_in_cluster(), full);
    }

    int tokens[Stage::warpgroups][rounds];
};

// The router's weights for a thread's rows. They are read before the job's matmuls, which hide the wait.
struct RowWeights {
    __device__ __forceinline__ void read(const Fusion& fusion, const Corner& corner) {
#pragma unroll
        for (int r = 0; r < WarpgroupSums::own_rows; r++) {
            const Corner mine = corner.moved(WarpgroupSums::row(r), 0);
            values[r] = mine.has_rows() ? fusion.row_weights[mine.row] : 0;
        }
    }

    float values[WarpgroupSums::own_rows];
};

// Backward works from gate and up as they were stored, so hidden must too.
__device__ __forceinline__ void send_swiglu(Outbox& outbox, WarpgroupSums& sums, const RowWeights& weights,
                                            const Fusion& fusion, const Corner& corner) {
    const auto gate = [&](int r, int c) { return sums.own(r, c); };
    const auto up = [&](int r, int c) { return sums.own(r, c + WarpgroupSums::own_columns / 2); };
    const auto hidden = [&](int r, int c) {
        const float g = round_to_bf16(gate(r, c));
        return weights.values[r] * (g * sigmoid(g) * round_to_bf16(up(r, c)));
    };
    if (fusion.wants_gate_up) {
        outbox.send_values<Bf16, Fusion::columns>(gate, fusion.gate, corner, false);
        outbox.send_values<Bf16, Fusion::columns>(up, fusion.up, corner, false);
    }
    if (fusion.wants_hidden) outbox.send_values<Bf16, Fusion::columns>(hidden, fusion.hidden, corner, false);
}

}  // namespace titanite::cuda
