// The names that nvcc gives a .cu file before its first line, for the host's compiler.
#pragma once

// It defines __global__, __device__ and __host__ as nothing, and __forceinline__ and __align__ as they should be.
#include <cuda_runtime.h>
#include <math.h>  // NOLINT(*-deprecated-headers): kernels call its functions without std::

#include <bit>
#include <cstdint>
#include <cstring>

#include "tests/simt/threads.h"

// A function's address is all that a launch knows of it, so the bound is written into its code, as a number of `nop`s.
#ifdef __clang__
#define __launch_bounds__(...)
#else
#define __launch_bounds__(threads, ...) __attribute__((patchable_function_entry(((threads) + 31) / 32)))
#endif

// Other threads write through the same pointers while this one waits.
#define __restrict__

// It would quietly give each thread a copy of its own. Kernels use dynamic_shared().
#undef __shared__
#define __shared__ static_shared_memory_is_not_emulated

// --- Threads that meet

inline void __syncthreads(int line = __builtin_LINE()) { titanite::simt::meet_block({"__syncthreads", line}); }

inline void __syncwarp(unsigned mask = ~0U) { titanite::simt::exchange("__syncwarp", mask, 0); }

namespace titanite::simt {

template <class T>
const uint64_t* exchange_bits(const char* name, unsigned mask, T value) {
    static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    return exchange(name, mask, bits);
}

// A warp is cut into parts of `width` lanes, and `source` counts from the start of this lane's part.
template <class T>
T shuffle(const char* name, unsigned mask, T value, int source, int width) {
    if (width < 1 || width > 32 || (width & (width - 1)) != 0) reject_thread("a shuffle's width is no power of two");
    const uint64_t* values = exchange_bits(name, mask, value);
    if (source >= 0 && source < width) std::memcpy(&value, &values[lane() / width * width + source], sizeof(T));
    return value;
}

inline unsigned lanes_with(const uint64_t* values, uint64_t value) {
    unsigned lanes = 0;
    for (int i = 0; i < 32; i++) lanes |= static_cast<unsigned>(values[i] == value) << i;
    return lanes;
}

}  // namespace titanite::simt

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return titanite::simt::shuffle("__shfl_sync", mask, value, source & (width - 1), width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    return titanite::simt::shuffle("__shfl_xor_sync", mask, value, (threadIdx.x & (width - 1)) ^ flip, width);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    return titanite::simt::shuffle("__shfl_up_sync", mask, value, (threadIdx.x & (width - 1)) - distance, width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    return titanite::simt::shuffle("__shfl_down_sync", mask, value, (threadIdx.x & (width - 1)) + distance, width);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
    return titanite::simt::lanes_with(titanite::simt::exchange("__ballot_sync", mask, vote != 0 ? 1 : 0), 1);
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    const uint64_t* values = titanite::simt::exchange_bits("__match_any_sync", mask, value);
    return titanite::simt::lanes_with(values, values[titanite::simt::lane()]);
}

// --- One thread

// No other thread runs meanwhile.
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
    const T before = *address;
    *address = before + value;
    return before;
}

inline unsigned atomicInc(unsigned* address, unsigned most) {
    const unsigned before = *address;
    *address = before >= most ? 0 : before + 1;
    return before;
}

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
// CUDA has these too, and without them a float would quietly become an int.
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
