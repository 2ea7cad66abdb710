// Hopper's instructions, one to a function. As with ptx.cuh, the emulator replaces this file.
//
// Only files named *_sm90.cu may use them. Those are also compiled for other GPUs, with their kernels left empty.
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx.cuh"

namespace titanite::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool compiling_for_sm90 = true;
#else
constexpr bool compiling_for_sm90 = false;
#endif

// As dynamic_shared(), on the 1,024 bytes after which a swizzle repeats.
__device__ inline void* swizzled_shared() {
    extern __shared__ __align__(1024) unsigned char swizzled_bytes[];
    return swizzled_bytes;
}

// --- Clusters: blocks that run at the same time, and can reach each other's shared memory

__device__ inline int block_in_cluster() {
    int block;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(block));
    return block;
}

// As __syncthreads(), for all the cluster's threads.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of one of the cluster's blocks.
__device__ inline uint32_t address_in(int block, const void* shared) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(block));
    return address;
}

// --- mbarriers. One lies in shared memory and goes through phases. A phase ends when it has had its count of arrivals,
// and all the bytes that it was told to expect.

enum class Mbarrier : uint64_t {};

// Other threads may use it after the next barrier.
__device__ inline void init_barrier(Mbarrier& barrier, int arrivals) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)),
        "r"(arrivals)
        : "memory");
}

__device__ inline void arrive(int block, Mbarrier& barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, &barrier)) : "memory");
}

__device__ inline void arrive_expecting(int block, Mbarrier& barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in(block, &barrier)),
                 "r"(bytes)
                 : "memory");
}

// Starts to write a word into a block's shared memory. Its 4 bytes count at that block's barrier.
__device__ inline void send_word(int block, int* to, int word, Mbarrier& barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(address_in(block, to)),
        "r"(word), "r"(address_in(block, &barrier))
        : "memory");
}

// Waits until the latest phase of that parity has ended. On a new barrier, parity 1 counts as ended. No sound wait
// comes near the limit of 2^35 cycles, or about 20 s. It fails the launch, and so turns a hang into an error.
__device__ inline void wait_for_phase(Mbarrier& barrier, int parity) {
    asm volatile(
        "{ .reg .pred p; .reg .u64 start, now;\n"
        "mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra ended;\n"
        "mov.u64 start, %%clock64;\n"
        "again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra ended;\n"
        "mov.u64 now, %%clock64; sub.s64 now, now, start; setp.lt.s64 p, now, 0x800000000; @p bra again;\n"
        "trap;\n"
        "ended: }" ::"r"(shared_address(&barrier)),
        "r"(parity)
        : "memory");
}

// --- TMA: one thread starts the copy of a whole box between a tensor and shared memory. What lies outside the tensor
// is loaded as zeros, and is not stored. The map must be a __grid_constant__ parameter.

// All the box's bytes count at the barrier.
__device__ inline void load_box(void* to, const CUtensorMap& map, int4 at, Mbarrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
        "[%6];"
        :
        : "r"(shared_address(to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier))
        : "memory");
}

// Likewise, to the same place and barrier in each block that has its bit in `blocks`.
__device__ inline void multicast_box(void* to, const CUtensorMap& map, int4 at, Mbarrier& barrier, uint16_t blocks) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
        :
        : "r"(shared_address(to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),
          "h"(blocks)
        : "memory");
}

// With `add`, the L2 cache adds the box to what is there.
__device__ inline void store_box(const CUtensorMap& map, int4 at, const void* from, bool add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %6, 0;\n"
        "@add cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
        "@!add cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
        "cp.async.bulk.commit_group; }"
        :
        : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(from)), "r"(int{add})
        : "memory");
}

// Waits until all but this thread's newest `pending` stores have read their shared memory.
template <int pending>
__device__ inline void wait_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

// TMA and wgmma reach shared memory by a path of their own. They see this thread's ordinary stores only after this.
__device__ inline void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// --- wgmma: four neighbouring warps, a warpgroup, multiply straight from shared memory, and do not wait for it

#define TITANITE_SUMS_4(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define TITANITE_SUMS_16(j) \
    TITANITE_SUMS_4(j), TITANITE_SUMS_4((j) + 1), TITANITE_SUMS_4((j) + 2), TITANITE_SUMS_4((j) + 3)
#define TITANITE_SUMS_64(j) \
    TITANITE_SUMS_16(j), TITANITE_SUMS_16((j) + 4), TITANITE_SUMS_16((j) + 8), TITANITE_SUMS_16((j) + 12)

// Comes between any other use of the sums' registers and a wgmma.
__device__ inline void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts d (64 x 256) = a (64 x 16) b (16 x 256), or with `add` d += a b. Each warp has 16 rows of d, and d[j] is as
// mma()'s c for columns 8j to 8j + 7. a and b are descriptors; in memory their depth runs along the rows, or down.
template <bool a_depth_down, bool b_depth_down>
__device__ inline void wgmma(float (&d)[32][4], uint64_t a, uint64_t b, bool add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
        "%23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, "
        "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, "
        "%65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, "
        "%86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, "
        "%106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, "
        "%124, %125, %126, %127}, "
        "%128, %129, add, 1, 1, %131, %132; }"
        : TITANITE_SUMS_64(0), TITANITE_SUMS_64(16)
        : "l"(a), "l"(b), "r"(int{add}), "n"(int{a_depth_down}), "n"(int{b_depth_down})
        : "memory");
}

// Makes a group of the wgmmas that have been started since the last one.
__device__ inline void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest `pending` groups. It names d so that the compiler does not read that any earlier.
template <int pending>
__device__ inline void wait_wgmmas(float (&d)[32][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %128;"
                 : TITANITE_SUMS_64(0), TITANITE_SUMS_64(16)
                 : "n"(pending)
                 : "memory");
}

}  // namespace titanite::cuda
