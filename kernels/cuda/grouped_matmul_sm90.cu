// All the experts' matmuls in one launch, on Hopper. kernels/bench/ladders/experts_sm90.cu builds up to this kernel.
//
// A job is 256 x 256 of one expert's result, and a cluster of two blocks does one job after another. Their warps have
// three roles, which meet only at mbarriers:
//
//     the scheduler   One thread of the first block draws the next job's number, and tells both blocks what it means.
//     the producer    One thread of each block has TMA fill a ring of stages. It loads its block's rows of a, and half
//                     of b for both blocks, which spares the L2 cache a third of the traffic.
//     the consumers   Two warpgroups of each block multiply 64 x 256 each, and hand their sums to TMA.
//
// Jobs are drawn and not dealt, since experts differ in size and NCCL may hold some multiprocessors. Who does a job
// makes no difference to its bits. The tensor cores are the limit, or with few rows to an expert the weights' bytes.
//
// With `fused` it is ExpertGateUp, whose parts are in expert_fusion_sm90.cuh. Pass over those at a first reading.
#include "kernels/cuda/expert_fusion_sm90.cuh"
#include "kernels/cuda/grouped_matmul.h"

namespace titanite::cuda {
namespace {

constexpr int stages = 4;
constexpr int consumer_warps = Stage::warpgroups * warps_in_group;
constexpr int block_threads = (consumer_warps + 2) * warp_size;

struct Job {
    Corner a;
    Corner b;
    Corner out;
    int steps;  // through the depth; 0 when no job is left
};

struct Shared {
    Stage stage[stages];
    Outbox outbox[consumer_warps];
    Ring<stages> ring;
    Job job;
    Ring<1> mail;
};

struct Problem {
    __device__ int job_rows() const { return cluster_blocks * Stage::warpgroups * box_side; }
    __device__ int down() const { return (matrix_rows + job_rows() - 1) / job_rows(); }  // jobs in a gradient's column

    // A warpgroup's first row within a job. The blocks alternate, so that a job with few rows still uses them all.
    __device__ int row_of(int warpgroup) const { return (warpgroup * cluster_blocks + block_in_cluster()) * box_side; }

    CUtensorMap out;
    CUtensorMap a;
    CUtensorMap b;
    const int32_t* offsets;
    int experts;
    int matrix_rows;  // of one expert's weights, or their gradient
    int job_columns;
    int across;  // jobs side by side
    int steps;   // where the depth is not the expert's rows
    int cluster_blocks;
    bool add;
    Fusion fusion;  // in place of `out` and `a`
};

// --- The scheduler

// The next job's number. A launch's last draw wraps it round to 0, and all launches are on one stream.
__device__ unsigned next_number = 0;

// Neighbouring numbers share a or b, and so find them in the L2 cache. Some numbers are spare, and get no steps.
template <MatmulForm form>
__device__ Job job_of(const Problem& p, int number) {
    const int column = number % p.across * p.job_columns;
    const int band = number / p.across;
    if constexpr (form == MatmulForm::at_b) {
        const int expert = band / p.down();
        const int row = band % p.down() * p.job_rows();
        const Corner rows{p.offsets[expert], 0, p.offsets[expert + 1]};
        const Corner matrix{expert * p.matrix_rows, 0, (expert + 1) * p.matrix_rows};
        // An expert without rows takes one step over nothing, if its matrix must be zeroed.
        const int steps = max((rows.end - rows.row + box_side - 1) / box_side, p.add ? 0 : 1);
        return {rows.moved(0, row), rows.moved(0, column), matrix.moved(row, column), steps};
    } else {
        const auto [expert, row] = find_group_tile(p.offsets, p.experts, p.job_rows(), band);
        const Corner rows{p.offsets[expert], 0, p.offsets[expert + 1]};
        const Corner matrix{expert * p.matrix_rows, 0, (expert + 1) * p.matrix_rows};
        if (row >= rows.end - rows.row) return {};
        return {rows.moved(row, 0), form == MatmulForm::a_bt ? matrix.moved(column, 0) : matrix.moved(0, column),
                rows.moved(row, column), p.steps};
    }
}

template <MatmulForm form>
__device__ void schedule(const Problem& p, Shared& shared) {
    const int bands = form == MatmulForm::at_b ? p.experts * p.down() : p.offsets[p.experts] / p.job_rows() + p.experts;
    const unsigned numbers = bands * p.across;
    const unsigned last_draw = numbers + gridDim.x / p.cluster_blocks - 1;  // each cluster draws one too many
    for (unsigned turn = 0;; turn++) {
        shared.mail.wait_until_empty(turn);
        Job job{};
        for (unsigned number; job.steps == 0 && (number = atomicInc(&next_number, last_draw)) < numbers;)
            job = job_of<form>(p, static_cast<int>(number));
        for (int block = 0; block < p.cluster_blocks; block++) {
            arrive_expecting(block, shared.mail.full(turn), sizeof(Job));
#pragma unroll
            for (unsigned i = 0; i < sizeof(Job) / sizeof(int); i++) {
                send_word(block, reinterpret_cast<int*>(&shared.job) + i, reinterpret_cast<const int*>(&job)[i],
                          shared.mail.full(turn));
            }
        }
        if (job.steps == 0) return;
    }
}

// --- The producer

template <MatmulForm form, bool fused = false>
__device__ __forceinline__ void load_b(const Problem& p, const Job& job, int k, Stage& stage, Mbarrier& full) {
    const int own_boxes = Stage::boxes_across / p.cluster_blocks;
    for (int i = 0; i < own_boxes; i++) {
        const int box = block_in_cluster() * own_boxes + i;
        const int line = fused ? box % 2 * box_side + box / 2 * (p.matrix_rows / 2) : box * box_side;
        multicast_box(&stage.b[box], p.b, box_at<form != MatmulForm::a_bt>(job.b, line, k), full,
                      (1 << p.cluster_blocks) - 1);
    }
}

template <MatmulForm form>
__device__ void produce(const Problem& p, Shared& shared) {
    for (unsigned jobs = 0, turn = 0;; jobs++) {
        shared.mail.wait_until_full(jobs);
        const Job job = shared.job;
        if (job.steps == 0) return;
        arrive(0, shared.mail.empty(jobs));
        for (int k = 0; k < job.steps * box_side; k += box_side, turn++) {
            Stage& stage = shared.stage[turn % stages];
            Mbarrier& full = shared.ring.full(turn);
            shared.ring.wait_until_empty(turn);
            arrive_expecting(block_in_cluster(), full, sizeof(Stage));
            for (int i = 0; i < Stage::warpgroups; i++)
                load_box(&stage.a[i], p.a, box_at<form == MatmulForm::at_b>(job.a, p.row_of(i), k), full);
            load_b<form>(p, job, k, stage, full);
        }
    }
}

// Here the whole warp works. It announces a stage's rows two turns after starting them, when they have long arrived.
// Any later would deadlock, since consumers release a stage only once they have begun the next.
__device__ __forceinline__ void produce_gathering(const Problem& p, Shared& shared) {
    static_assert(stages >= 4);
    Gatherer gatherer;
    for (unsigned jobs = 0, turn = 0;; jobs++) {
        shared.mail.wait_until_full(jobs);
        const Job job = shared.job;
        if (job.steps == 0) return;
        __syncwarp();
        if (lane() == 0) arrive(0, shared.mail.empty(jobs));
#pragma unroll
        for (int i = 0; i < Stage::warpgroups; i++) gatherer.find_tokens(p.fusion, i, job.a.moved(p.row_of(i), 0));

        for (int step = 0; step < job.steps; step++, turn++) {
            Stage& stage = shared.stage[turn % stages];
            shared.ring.wait_until_empty(turn);
            if (lane() == 0) {
                arrive_expecting(block_in_cluster(), shared.ring.full(turn), sizeof(stage.b));
                load_b<MatmulForm::a_bt, true>(p, job, step * box_side, stage, shared.ring.full(turn));
            }
            __syncwarp();
            gatherer.start(p.fusion, stage, step * box_side);
            if (step >= 2) Gatherer::announce<2>(shared.ring.full(turn - 2));
        }
        if (job.steps >= 2) Gatherer::announce<1>(shared.ring.full(turn - 2));
        Gatherer::announce<0>(shared.ring.full(turn - 1));
    }
}

// --- The consumers

template <MatmulForm form, class Out, bool fused>
__device__ __forceinline__ void consume(const Problem& p, Shared& shared, int own_warp) {
    const int warpgroup = own_warp / warps_in_group;
    // Both blocks' producers write to a stage, so both must hear that this warp is done with it.
    const auto release = [&](unsigned turn) {
        __syncwarp();
        if (lane() < p.cluster_blocks) arrive(lane(), shared.ring.empty(turn));
    };
    WarpgroupSums sums;
    for (unsigned jobs = 0, turn = 0;; jobs++) {
        shared.mail.wait_until_full(jobs);
        const Corner corner = shared.job.out.moved(p.row_of(warpgroup), 0);
        const int steps = shared.job.steps;
        if (steps == 0) break;
        __syncwarp();
        if (lane() == 0) arrive(0, shared.mail.empty(jobs));

        if (!corner.has_rows()) {  // which leaves the tensor cores to the other warpgroup
            for (int step = 0; step < steps; step++, turn++) {
                shared.ring.wait_until_full(turn);
                release(turn);
            }
            continue;
        }
        const Corner own_rows = corner.moved(own_warp % warps_in_group * Outbox::rows, 0);
        [[maybe_unused]] RowWeights weights;
        if constexpr (fused) weights.read(p.fusion, own_rows);
        for (int step = 0; step < steps; step++, turn++) {
            shared.ring.wait_until_full(turn);
            start_matmul<form>(sums, shared.stage[turn % stages], warpgroup, step > 0);
            wait_wgmmas<1>(sums.values[0]);
            if (step > 0) release(turn - 1);
        }
        wait_wgmmas<0>(sums.values[0]);
        release(turn - 1);
        if constexpr (fused) {
            send_swiglu(shared.outbox[own_warp], sums, weights, p.fusion, own_rows);
        } else {
            shared.outbox[own_warp].send<Out>(sums, p.out, own_rows, form == MatmulForm::at_b && p.add);
        }
    }
    if (lane() == 0) wait_stores<0>();
}

template <MatmulForm form, class Out, bool fused = false>
__global__ void __launch_bounds__(block_threads, 1) grouped_matmul_sm90_kernel(const __grid_constant__ Problem p) {
    if constexpr (compiling_for_sm90) {
        Shared& shared = *static_cast<Shared*>(swizzled_shared());
        if (threadIdx.x == 0) {
            shared.ring.init(p.cluster_blocks * consumer_warps, fused ? 2 : 1);
            shared.mail.init(p.cluster_blocks * (consumer_warps + 1));
        }
        sync_cluster();
        const int own_warp = __shfl_sync(all_lanes, warp(), 0);  // tells the compiler that the lanes agree
        if (own_warp < consumer_warps) {
            consume<form, Out, fused>(p, shared, own_warp);
        } else if (own_warp == consumer_warps) {
            if constexpr (fused) {
                produce_gathering(p, shared);
            } else if (lane() == 0) {
                produce<form>(p, shared);
            }
        } else if (lane() == 0 && block_in_cluster() == 0) {
            schedule<form>(p, shared);
        }
        __syncwarp();
        sync_cluster();  // a block's barriers must outlast the other's arrivals
    }
}

Shape shape_for(const Gpu& gpu, int cluster_blocks) {
    return {round_up(gpu.facts().multiprocessors, cluster_blocks), block_threads, sizeof(Shared),
            static_cast<unsigned>(cluster_blocks)};
}

template <MatmulForm form, class Out>
void start(Gpu& gpu, const GroupedMatmul& op, int cluster_blocks) {
    const Problem problem{
        .out = ragged_map(op.out, Outbox::rows),
        .a = ragged_map(op.a, box_side),
        .b = ragged_map(op.b, box_side),
        .offsets = op.offsets.data<int32_t>(),
        .experts = static_cast<int>(op.experts()),
        .matrix_rows = static_cast<int>((form == MatmulForm::at_b ? op.out : op.b).rows() / op.experts()),
        .job_columns = Stage::columns,
        .across = static_cast<int>(divide_up(op.out.columns(), Stage::columns)),
        .steps = static_cast<int>(divide_up(op.a.columns(), box_side)),
        .cluster_blocks = cluster_blocks,
        .add = op.add};
    launch<grouped_matmul_sm90_kernel<form, Out>>(gpu, shape_for(gpu, cluster_blocks), problem);
}

}  // namespace

void grouped_matmul_sm90(Gpu& gpu, const GroupedMatmul& op, int cluster_blocks) {
    EXPECT(Stage::boxes_across % cluster_blocks == 0);
    if (op.form == MatmulForm::a_bt) start<MatmulForm::a_bt, Bf16>(gpu, op, cluster_blocks);
    if (op.form == MatmulForm::a_b) start<MatmulForm::a_b, Bf16>(gpu, op, cluster_blocks);
    if (op.form == MatmulForm::at_b) start<MatmulForm::at_b, float>(gpu, op, cluster_blocks);
}

void expert_gate_up_sm90(Gpu& gpu, const ExpertGateUp& op, const Tensor& row_tokens, const Tensor& row_weights) {
    const int64_t inner = op.inner();
    const auto map_of = [&](const Tensor& out, int64_t first) {
        return out ? ragged_map(out.slice_columns(first, inner), Outbox::rows) : CUtensorMap{};
    };
    const Problem problem{.b = ragged_map(op.matrices, box_side),
                          .offsets = op.offsets.data<int32_t>(),
                          .experts = static_cast<int>(op.experts()),
                          .matrix_rows = static_cast<int>(2 * inner),
                          .job_columns = Fusion::columns,
                          .across = static_cast<int>(divide_up(inner, Fusion::columns)),
                          .steps = static_cast<int>(divide_up(op.x.columns(), box_side)),
                          .cluster_blocks = usual_cluster_blocks,
                          .fusion = {.gate = map_of(op.gate_up, 0),
                                     .up = map_of(op.gate_up, inner),
                                     .hidden = map_of(op.hidden, 0),
                                     .x = op.x.data<Bf16>(),
                                     .stride = op.x.stride(),
                                     .width = static_cast<int>(op.x.columns()),
                                     .row_tokens = row_tokens.data<int32_t>(),
                                     .row_weights = row_weights.data<float>(),
                                     .wants_gate_up = bool(op.gate_up),
                                     .wants_hidden = bool(op.hidden)}};
    launch<grouped_matmul_sm90_kernel<MatmulForm::a_bt, Bf16, true>>(gpu, shape_for(gpu, usual_cluster_blocks),
                                                                     problem);
}

// Otherwise the driver has compiled the empty kernel from the PTX for sm_80.
bool is_built_for_sm90() {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes,
                                reinterpret_cast<const void*>(grouped_matmul_sm90_kernel<MatmulForm::a_bt, Bf16>)),
          "loading kernels");
    return attributes.ptxVersion == 90;
}

}  // namespace titanite::cuda
