// Holds the emulator's rules for Hopper to CuTe's, which run on the host too. `make test-cute` fetches it, and runs
// this.
//
// The kernels and the emulator have the same authors, and could share a misreading. CuTe is how NVIDIA's own kernels
// make their descriptors, and it also says where it takes each element to be.
#include <cstdint>
#include <cstdio>

#include "tests/simt/hopper_layout.h"

namespace {

alignas(1024) unsigned char shared[64 << 10];

uint32_t offset_in_shared(const void* pointer) { return static_cast<const unsigned char*>(pointer) - shared; }

}  // namespace

#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
#define __cvta_generic_to_shared offset_in_shared
#include <cute/tensor.hpp>

namespace {

using namespace cute;
using namespace titanite::simt;
using Element = bfloat16_t;

int failures = 0;

// The wrong rule shows that the comparison can fail.
struct Tally {
    void add(uint32_t expected, uint32_t by_rule, uint32_t by_wrong_rule) {
        places++;
        misses += by_rule != expected ? 1 : 0;
        wrong_misses += by_wrong_rule != expected ? 1 : 0;
    }

    void report(const char* layout, const char* what) const {
        const bool passed = misses == 0 && wrong_misses > 0;
        std::printf("%s %s, %s: %d of %d places differ, and %d by a wrong rule\n", passed ? "ok    " : "FAILED", layout,
                    what, misses, places, wrong_misses);
        failures += passed ? 0 : 1;
    }

    int places = 0;
    int misses = 0;
    int wrong_misses = 0;
};

template <GMMA::Major major>
auto two_warpgroups() {
    return make_tiled_mma(SM90_64x256x16_F32BF16BF16_SS<major, major>{}, Layout<Shape<_2, _1, _1>>{});
}

// Both are (one instruction's operand, instructions along the lines, instructions along the depth).
void compare_operand(Tally& tally, const auto& elements, const auto& descriptors, bool depth_down) {
    const int lines = size<0>(elements) / 16;
    for (int step = 0; step < size<2>(elements); step++) {
        const Described operand{GmmaDescriptor(descriptors(0, 0, step)).desc_, depth_down};
        const Described other_swizzle{operand.descriptor ^ 1ULL << 62, depth_down};
        for (int i = 0; i < 16 * lines; i++) {
            tally.add(offset_in_shared(&elements(i, 0, step)), operand.address(i % lines, i / lines),
                      other_swizzle.address(i % lines, i / lines));
        }
    }
}

template <GMMA::Major major, class Atom>
void compare_layout(const char* name, uint32_t span) {
    constexpr bool depth_down = major == GMMA::Major::MN;
    const auto at = [](int byte) { return make_smem_ptr(reinterpret_cast<Element*>(shared + byte)); };
    const auto a = make_tensor(at(1024), tile_to_shape(Atom{}, Shape<_128, _64>{}));
    const auto b = make_tensor(at(18 << 10), tile_to_shape(Atom{}, Shape<_256, _64>{}));
    Tally operands;
    for (const int thread : {0, 128}) {
        const auto own = two_warpgroups<major>().get_slice(thread);
        compare_operand(operands, own.partition_A(a), own.make_fragment_A(own.partition_A(a)), depth_down);
        compare_operand(operands, own.partition_B(b), own.make_fragment_B(own.partition_B(b)), depth_down);
    }
    operands.report(name, "wgmma's operands");

    if constexpr (!depth_down) {  // CuTe gives TMA boxes that are one atom wide
        Tally box;
        for (int row = 0; row < 128; row++) {
            for (uint32_t byte = 0; byte < span; byte += 2)
                box.add(offset_in_shared(&a(row, byte / 2)), address_in_box(1024, span, row, byte),
                        1024 + row * 144 + byte);
        }
        box.report(name, "TMA's box");
    }
}

void compare_sums() {
    Tally tally;
    for (int thread = 0; thread < 128; thread++) {
        const auto places =
            two_warpgroups<GMMA::Major::K>().get_slice(thread).partition_C(make_identity_tensor(Shape<_128, _256>{}));
        for (int i = 0; i < size(places); i++) {
            const SumPlace ours = place_of_sum(thread, i), wrong = place_of_sum(thread, i ^ 2);
            tally.add(256 * get<0>(places(i)) + get<1>(places(i)), 256 * ours.row + ours.column,
                      256 * wrong.row + wrong.column);
        }
    }
    tally.report("64 x 256", "wgmma's sums");
}

}  // namespace

int main() {
    using enum GMMA::Major;
    compare_layout<K, GMMA::Layout_K_INTER_Atom<Element>>("depth along, no swizzle", 16);
    compare_layout<K, GMMA::Layout_K_SW32_Atom<Element>>("depth along, 32 bytes", 32);
    compare_layout<K, GMMA::Layout_K_SW64_Atom<Element>>("depth along, 64 bytes", 64);
    compare_layout<K, GMMA::Layout_K_SW128_Atom<Element>>("depth along, 128 bytes", 128);
    compare_layout<MN, GMMA::Layout_MN_INTER_Atom<Element>>("depth down, no swizzle", 16);
    compare_layout<MN, GMMA::Layout_MN_SW32_Atom<Element>>("depth down, 32 bytes", 32);
    compare_layout<MN, GMMA::Layout_MN_SW64_Atom<Element>>("depth down, 64 bytes", 64);
    compare_layout<MN, GMMA::Layout_MN_SW128_Atom<Element>>("depth down, 128 bytes", 128);
    compare_sums();
    return failures == 0 ? 0 : 1;
}
