// Faults in the use of TMA, mbarriers, wgmma and clusters. One small matmul has a place for each.
#include "kernels/cuda/warpgroup_matmul.cuh"
#include "tests/simt/faults/fault.h"

namespace titanite::simt {
namespace {

using namespace cuda;
using cuda::wait_stores, cuda::wait_wgmmas;  // not the emulator's own

enum class Slip {
    none,
    load_wait,
    bytes,
    swizzle,
    wgmma_fence,
    early_load,
    wgmma_wait,
    proxy_fence,
    store_wait,
    early_end
};

constexpr int columns = 32;  // of the result: one box of fp32

struct Shared {
    Stage stage;
    alignas(1024) float out[box_side][columns];
    Mbarrier full;
    Mbarrier done;
};

struct Maps {
    CUtensorMap out;
    CUtensorMap a;
    CUtensorMap b;
};

// The second block computes out = a bᵀ, and the first only waits to hear of it.
__global__ void small_matmul(const __grid_constant__ Maps maps, Slip slip) {
    Shared& shared = *static_cast<Shared*>(swizzled_shared());
    const bool leads = threadIdx.x == 0;
    if (leads) init_barrier(shared.full, 1);
    if (leads) init_barrier(shared.done, 1);
    sync_cluster();
    if (block_in_cluster() == 0) {
        if (slip != Slip::early_end) wait_for_phase(shared.done, 0);
        return;
    }

    const Corner corner{0, 0, box_side};
    if (leads) {
        arrive_expecting(1, shared.full, (slip == Slip::bytes ? 6 : 5) * sizeof(Box));
        load_box(shared.stage.a, maps.a, corner.in_map(), shared.full);
        for (int i = 0; i < Stage::boxes_across; i++)
            load_box(&shared.stage.b[i], maps.b, box_at<false>({0, 0, columns}, i * box_side, 0), shared.full);
    }
    __syncthreads();
    if (slip != Slip::load_wait) wait_for_phase(shared.full, 0);

    WarpgroupSums sums;
    if (slip != Slip::wgmma_fence) fence_wgmma();
    const uint64_t to_64_bytes = slip == Slip::swizzle ? 3ULL << 62 : 0;
    for (int k = 0; k < box_side; k += 16) {
        wgmma<false, false>(sums.values[0], descriptor<false>(shared.stage.a, k) ^ to_64_bytes,
                            descriptor<false>(shared.stage.b, k), true);
    }
    commit_wgmmas();
    if (leads && slip == Slip::early_load) load_box(shared.stage.a, maps.a, corner.in_map(), shared.full);
    if (slip != Slip::wgmma_wait) wait_wgmmas<0>(sums.values[0]);

    sums.for_each([&](float sum, Spot at) {
        if (at.column < columns) shared.out[16 * warp() + at.row][at.column ^ (at.row % 8 * 4)] = sum;
    });
    wait_wgmmas<0>(sums.values[0]);
    if (slip != Slip::proxy_fence) fence_proxy();
    __syncthreads();
    if (!leads) return;
    store_box(maps.out, corner.in_map(), shared.out, false);
    if (slip != Slip::store_wait) wait_stores<0>();
    arrive(0, shared.done);
}

void multiply_with(Slip slip) {
    // Small whole numbers, which bf16 holds and fp32 adds exactly.
    std::vector<Bf16> numbers((box_side + columns) * box_side);
    for (int i = 0; i < std::ssize(numbers); i++)
        numbers[i] = narrow<Bf16>(static_cast<float>((i * i + 3 * i) % 23 - 11));
    std::vector<float> expected(box_side * columns);
    for (int i = 0; i < std::ssize(expected); i++) {
        for (int k = 0; k < box_side; k++)
            expected[i] +=
                widen(numbers[i / columns * box_side + k]) * widen(numbers[(box_side + i % columns) * box_side + k]);
    }

    Gpu gpu(0, {});
    gpu.take_memory(1 << 20);
    const Tensor both = gpu.upload(numbers, box_side + columns, box_side);
    const Tensor out = gpu.empty(DType::fp32, box_side, columns);
    const Maps maps{ragged_map(out, box_side), ragged_map(both.slice_rows(0, box_side), box_side),
                    ragged_map(both.slice_rows(box_side, columns), box_side)};
    launch<small_matmul>(gpu, {2, warps_in_group * warp_size, sizeof(Shared), 2}, maps, slip);
    if (gpu.download<float>(out) != expected) throw RunError("wrong answer");
}

bool add_slip(const std::string& name, const std::string& symptom, Slip slip) {
    return add_fault("hopper: " + name, symptom, [slip](bool planted) { multiply_with(planted ? slip : Slip::none); });
}

const bool added[]{
    add_slip("a missing wait for TMA's load", "wgmma reads shared memory that has not arrived", Slip::load_wait),
    add_slip("an mbarrier that expects too many bytes", "a deadlock", Slip::bytes),
    add_slip("a descriptor with the wrong swizzle", "wrong answer", Slip::swizzle),
    add_slip("a missing wgmma.fence", "no wgmma.fence", Slip::wgmma_fence),
    add_slip("a stage that is filled again too soon", "overwritten while wgmma was reading it", Slip::early_load),
    add_slip("a missing wait for wgmma", "wrong answer", Slip::wgmma_wait),
    add_slip("a missing proxy fence", "written with no proxy fence", Slip::proxy_fence),
    add_slip("a missing wait for TMA's store", "ends while TMA is reading", Slip::store_wait),
    add_slip("a block that ends before its cluster is done with it", "after its block has ended", Slip::early_end),
};

}  // namespace
}  // namespace titanite::simt
