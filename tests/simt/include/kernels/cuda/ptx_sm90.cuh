// Stands in for kernels/cuda/ptx_sm90.cuh, which says what each function does.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "tests/simt/hopper.h"

namespace titanite::cuda {

constexpr bool compiling_for_sm90 = true;

inline void* swizzled_shared() { return simt::shared_memory(); }
using simt::shared_address;

using simt::block_in_cluster;
inline void sync_cluster(int line = __builtin_LINE()) { simt::meet_cluster({"barrier.cluster", line}); }

enum class Mbarrier : uint64_t {};

inline void init_barrier(Mbarrier& barrier, int arrivals) { simt::init_barrier(&barrier, arrivals); }
inline void arrive(int block, Mbarrier& barrier) { simt::arrive(block, &barrier, 0); }
inline void arrive_expecting(int block, Mbarrier& barrier, int bytes) { simt::arrive(block, &barrier, bytes); }
inline void send_word(int block, int* to, int word, Mbarrier& barrier) { simt::send_word(block, to, word, &barrier); }
inline void wait_for_phase(Mbarrier& barrier, int parity) { simt::wait_for_phase(&barrier, parity); }

inline void load_box(void* to, const CUtensorMap& map, int4 at, Mbarrier& barrier) {
    simt::load_box(to, map, at, &barrier, 1 << block_in_cluster());
}

inline void multicast_box(void* to, const CUtensorMap& map, int4 at, Mbarrier& barrier, uint16_t blocks) {
    simt::load_box(to, map, at, &barrier, blocks);
}

using simt::store_box;

template <int pending>
inline void wait_stores() {
    simt::wait_stores(pending);
}

using simt::fence_proxy;

using simt::commit_wgmmas;
using simt::fence_wgmma;

template <bool a_depth_down, bool b_depth_down>
inline void wgmma(float (&d)[32][4], uint64_t a, uint64_t b, bool add) {
    simt::wgmma_m64n256k16(d[0], {a, a_depth_down}, {b, b_depth_down}, add);
}

template <int pending>
inline void wait_wgmmas(float (&/*d*/)[32][4]) {
    simt::wait_wgmmas(pending);
}

}  // namespace titanite::cuda
