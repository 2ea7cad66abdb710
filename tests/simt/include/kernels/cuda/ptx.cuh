// Stands in for kernels/cuda/ptx.cuh, which says what each function does.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/dtype.h"
#include "tests/simt/threads.h"

namespace titanite::cuda {

inline void* dynamic_shared() { return simt::shared_memory(); }

inline uint32_t pack_bf16(float first, float second) {
    return static_cast<uint32_t>(narrow<Bf16>(first)) | static_cast<uint32_t>(narrow<Bf16>(second)) << 16;
}

inline float fast_exp2(float x) {
    const float y = std::exp2(x);
    return y < std::numeric_limits<float>::min() ? 0 : y;
}

inline void store_words(void* to, const uint32_t* words) {
    *static_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

// A GPU passes over a bad address here, but it would mean that the wrong bytes were asked for.
inline void prefetch(const void* global) {
    [[maybe_unused]] const char byte = *static_cast<const volatile char*>(global);
}

inline void copy_async(void* shared, const void* global, int bytes) { simt::start_copy(shared, global, bytes); }

inline void commit_copies() { simt::commit_group(); }

template <int pending>
inline void wait_copies() {
    simt::wait_group(pending);
}

inline void load_matrices(uint32_t (&r)[4], const void* row, int line = __builtin_LINE()) {
    simt::ldmatrix(r, row, false, line);
}

inline void load_matrices_transposed(uint32_t (&r)[4], const void* row, int line = __builtin_LINE()) {
    simt::ldmatrix(r, row, true, line);
}

inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE()) {
    simt::mma_m16n8k16(c, a, b0, b1, line);
}

}  // namespace titanite::cuda
