// What a kernel's thread can ask of an emulated Hopper. ptx_sm90.cuh puts the kernels' names on it.
#pragma once

#include <cuda.h>

#include "tests/simt/hopper_layout.h"
#include "tests/simt/threads.h"

namespace titanite::simt {

uint32_t shared_address(const void* pointer);

void init_barrier(void* barrier, int arrivals);
void arrive(int block, void* barrier, int expected_bytes);
void wait_for_phase(void* barrier, int parity);
void send_word(int block, void* to, int word, void* barrier);

void load_box(void* to, const CUtensorMap& map, int4 at, void* barrier, unsigned blocks);
void store_box(const CUtensorMap& map, int4 at, const void* from, bool add);
void wait_stores(int pending);
void fence_proxy();

void fence_wgmma();
void wgmma_m64n256k16(float* d, Described a, Described b, bool add);
void commit_wgmmas();
void wait_wgmmas(int pending);

}  // namespace titanite::simt
