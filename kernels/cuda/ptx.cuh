// The instructions that C++ has no words for, one to a function. The emulator replaces only this and ptx_sm90.cuh.
// Below, g is lane / 4 and t is lane % 4. A register holds two bf16 numbers, the first in its low half.
#pragma once

#include <cstdint>

namespace titanite::cuda {

// The block's Shape::shared_bytes.
__device__ inline void* dynamic_shared() {
    extern __shared__ __align__(128) unsigned char shared_bytes[];
    return shared_bytes;
}

// Both to the nearest bf16, ties to even.
__device__ inline uint32_t pack_bf16(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// 2^x to within 2 units in the last place.
__device__ inline float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Four words to an aligned place. Left to itself, nvcc sometimes stores them one by one.
__device__ inline void store_words(void* to, const uint32_t* words) {
    asm volatile("st.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3])
                 : "memory");
}

// Starts to bring the bytes round an address into the L2 cache. Nothing waits for them, and no register holds them.
__device__ inline void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

__device__ inline uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to fill 16 aligned bytes of shared memory, past the registers: `bytes` from global memory, then zeros.
__device__ inline void copy_async(void* shared, const void* global, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes)
                 : "memory");
}

// Makes a group of the copies that this thread has started since the last one. An empty group counts too.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `pending` groups. Other threads see the bytes only after a barrier.
template <int pending>
__device__ inline void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// A warp loads four 8 x 8 matrices of bf16 from shared memory. Lanes 8j to 8j + 7 give the rows of matrix j, and r[j]
// gets its elements (g, 2t) and (g, 2t + 1).
__device__ inline void load_matrices(uint32_t (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Likewise, but r[j] gets (2t, g) and (2t + 1, g).
__device__ inline void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// A warp's c (16 x 8) += a (16 x 16) b (16 x 8), on the tensor cores. Each register starts at:
//     a: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)        b: (2t, g), (2t + 8, g)
//     c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace titanite::cuda
