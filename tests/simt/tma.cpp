// Tensor maps, and TMA's copies of boxes. A load reads its tensor at once and arrives late; a store writes at its wait.
#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "tests/simt/async.h"
#include "tests/simt/hopper.h"
#include "tests/simt/runtime.h"

namespace titanite::simt {
namespace {

struct Map {
    static constexpr uint64_t encoded = 0x70616d726f736e65;

    // What a box has of one of its rows.
    struct Row {
        std::byte* start = nullptr;
        int64_t bytes = 0;
    };

    Row row_of(int4 at, uint32_t row) const {
        const int64_t y = int64_t{at.y} + row;
        if (at.x >= sizes[0] || y >= sizes[1] || at.z >= sizes[2] || at.w >= sizes[3]) return {};
        const uint64_t offset = at.x * element + y * strides[0] + at.z * strides[1] + at.w * strides[2];  // modulo 2^64
        const Row inside{start + offset, std::min<int64_t>(span, (sizes[0] - at.x) * element)};
        if (!is_device_memory(inside.start, inside.bytes)) reject_thread("TMA's box reaches outside device memory");
        return inside;
    }

    uint64_t mark;
    std::byte* start;
    int64_t element;
    int64_t sizes[4];
    uint64_t strides[3];
    uint32_t span;  // of the swizzle, and of a box's row
    uint32_t box_rows;
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

CUresult encode(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* start, const cuuint64_t* sizes,
                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                CUtensorMapFloatOOBfill fill) {
    const int64_t element = type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16  ? 2
                            : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4
                                                                      : 0;
    const uint32_t span = swizzle == CU_TENSOR_MAP_SWIZZLE_128B  ? 128
                          : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64
                          : swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32
                                                                 : 16;
    require(rank == 4 && box[0] * element == span && box[2] == 1 && box[3] == 1 &&
                std::count(steps, steps + 4, 1) == 4 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            "cuTensorMapEncodeTiled: only flat boxes as wide as their swizzle, in bf16 or fp32 of four dimensions, "
            "are emulated");
    require(reinterpret_cast<uintptr_t>(encoded) % 64 == 0,
            "cuTensorMapEncodeTiled: the map is not aligned to 64 bytes");
    require(
        (reinterpret_cast<uintptr_t>(start) | strides[0] | strides[1] | strides[2]) % 16 == 0 &&
            (strides[0] | strides[1] | strides[2]) >> 40 == 0,
        "cuTensorMapEncodeTiled: the address and strides must be multiples of 16 bytes, and the strides below 2^40");
    require(box[1] >= 1 && box[1] <= 256, "cuTensorMapEncodeTiled: a box cannot have {} rows", box[1]);
    Map map{Map::encoded, static_cast<std::byte*>(start), element, {}, {}, span, box[1]};
    for (int i = 0; i < 4; i++) {
        require(sizes[i] >= 1 && sizes[i] <= 1ULL << 32, "cuTensorMapEncodeTiled: a size cannot be {}", sizes[i]);
        map.sizes[i] = static_cast<int64_t>(sizes[i]);
    }
    std::copy_n(strides, 3, map.strides);
    std::memcpy(encoded, &map, sizeof(map));
    return CUDA_SUCCESS;
}

Map decode(const CUtensorMap& encoded, int4 at, const void* shared) {
    Map map;
    std::memcpy(&map, &encoded, sizeof(map));
    if (map.mark != Map::encoded) reject_thread("TMA's map was never encoded");
    if (shared_address(shared) % 128 != 0 || at.x * map.element % 16 != 0)
        reject_thread("TMA's box must start on 128 bytes of shared memory, and on 16 of its tensor");
    if (at.x < 0 || at.y < 0 || at.z < 0 || at.w < 0)
        reject_thread("TMA's box starts before its tensor, which is not emulated");
    return map;
}

struct Store {
    Map map;
    int4 at;
    bool add;
    Reading reading{"TMA"};
    std::vector<float> words;  // by rows, without the swizzle
};

// By warp and lane.
auto& stores = *new std::map<std::pair<int, int>, std::deque<Store>>;

void finish(const Store& store) {
    store.reading.end();
    for (uint32_t row = 0; row < store.map.box_rows; row++) {
        const Map::Row to = store.map.row_of(store.at, row);
        const float* from = &store.words[row * store.map.span / 4];
        if (store.add) {
            for (int64_t i = 0; i < to.bytes / 4; i++) reinterpret_cast<float*>(to.start)[i] += from[i];
        } else if (to.bytes > 0) {
            std::memcpy(to.start, from, to.bytes);
        }
    }
}

}  // namespace

void load_box(void* to, const CUtensorMap& encoded, int4 at, void* barrier, unsigned blocks) {
    const Map map = decode(encoded, at, to);
    if (!is_device_memory(map.start, 1)) reject_thread("TMA loads by a map that does not start in device memory");
    const uint32_t start = shared_address(to);
    std::vector<std::byte> box(map.box_rows * map.span);
    for (uint32_t row = 0; row < map.box_rows; row++) {
        const Map::Row from = map.row_of(at, row);
        for (uint32_t byte = 0; byte < from.bytes; byte += 16) {
            std::memcpy(&box.at(address_in_box(start, map.span, row, byte) - start), from.start + byte,
                        std::min<int64_t>(16, from.bytes - byte));
        }
    }
    for (int block = 0; blocks >> block != 0; block++) {
        if ((blocks >> block & 1) != 0) start_delivery({block, start, shared_address(barrier), box});
    }
}

void store_box(const CUtensorMap& encoded, int4 at, const void* from, bool add) {
    const Map map = decode(encoded, at, from);
    if (map.sizes[0] * map.element % 16 != 0) reject_thread("TMA stores whole 16 bytes, and so past the end of a row");
    if (add && map.element != 4) reject_thread("TMA's additions are emulated only in fp32");
    Store& store = stores[{warp_in_cluster(), lane()}].emplace_back(Store{map, at, add});
    store.words.resize(map.box_rows * map.span / 4);
    const uint32_t start = shared_address(from);
    for (uint32_t byte = 0; byte < map.box_rows * map.span; byte += 16) {
        const uint32_t address = address_in_box(start, map.span, byte / map.span, byte % map.span);
        std::memcpy(&store.words[byte / 4], store.reading.read(address), 16);
    }
}

void wait_stores(int pending) {
    for (auto& own = stores[{warp_in_cluster(), lane()}]; std::ssize(own) > pending; own.pop_front())
        finish(own.front());
}

void end_stores() {
    for (const auto& entry : stores) {
        if (!entry.second.empty()) reject_thread("a block ends while TMA is reading its shared memory");
    }
}

}  // namespace titanite::simt

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* /*status*/) {
#endif
    titanite::simt::require(std::strcmp(name, "cuTensorMapEncodeTiled") == 0, "the driver's {} is not emulated", name);
    *function = reinterpret_cast<void*>(titanite::simt::encode);
    return cudaSuccess;
}
