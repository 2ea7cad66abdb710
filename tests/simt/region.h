// The bytes that a library call reads or writes, and the checks on them that a kernel would get from ASan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "tests/simt/simt.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace titanite::simt {

// `runs` runs of `run_bytes` each, whose starts lie `stride` bytes apart: the columns of a matrix, or one plain buffer.
struct Region {
    const void* start;
    int64_t run_bytes;
    int64_t runs = 1;
    int64_t stride = run_bytes;

    int64_t address(int64_t run = 0) const { return reinterpret_cast<intptr_t>(start) + run * stride; }
    int64_t extent() const { return (runs - 1) * stride + run_bytes; }
};

// Exact, so that two slices of one matrix that only interleave do not overlap.
inline bool overlap(const Region& a, const Region& b) {
    if (a.run_bytes == 0 || b.run_bytes == 0) return false;
    if (a.address() >= b.address() + b.extent() || b.address() >= a.address() + a.extent()) return false;
    for (int64_t run = 0; run < a.runs; run++) {
        const int64_t past_first = a.address(run) - (b.address() + b.run_bytes);
        const int64_t next = past_first < 0 ? 0 : past_first / b.stride + 1;  // b's first run that ends later
        if (next < b.runs && b.address(next) < a.address(run) + a.run_bytes) return true;
    }
    return false;
}

// Under ASan the arena poisons what is no tensor's. ASan would not see what oneDNN does with the memory.
inline void require_live_memory(const Region& region, int64_t alignment, const std::string& what) {
    require_device_memory(region.start, region.extent(), alignment, what);
#ifdef __SANITIZE_ADDRESS__
    for (int64_t run = 0; run < region.runs; run++) {
        char* bytes = static_cast<char*>(const_cast<void*>(region.start)) + run * region.stride;
        require(__asan_region_is_poisoned(bytes, region.run_bytes) == nullptr, "{} reaches outside its tensor", what);
    }
#endif
}

}  // namespace titanite::simt
