// wgmma. Each warp does its own 16 rows, since none needs the others' registers.
//
// The matmul is worked out at once, but kept here, and the registers hold poison until the wait for the last one.
#include <bit>
#include <cstring>
#include <deque>
#include <utility>

#include "tests/simt/async.h"
#include "tests/simt/hopper.h"
#include "tests/simt/runtime.h"

namespace titanite::simt {
namespace {

constexpr int columns = 256;
constexpr int registers_in_lane = 16 * columns / 32;

using Eight = float __attribute__((vector_size(32)));
using Row = Eight[columns / 8];

struct Matmuls {
    struct Operands {
        Described a;
        Described b;
        bool add;

        bool operator==(const Operands&) const = default;
    };

    Operands given[32];
    float* registers[32];
    Row sums[16];
    bool is_fenced = false;
    bool holds_sums = false;
    Reading uncommitted{"wgmma"};
    bool has_uncommitted = false;
    std::deque<Reading> groups;
};
Matmuls* const of_warp = new Matmuls[most_warps];

Matmuls& own() { return of_warp[warp_in_cluster()]; }

// Calls body(a lane's register, its sum).
template <class Body>
__attribute__((no_sanitize("address", "undefined"))) void for_each_sum(Matmuls& matmuls, const Body& body) {
    for (int thread = 0; thread < 32; thread++) {
        for (int i = 0; i < registers_in_lane; i++) {
            const SumPlace at = place_of_sum(thread, i);
            body(matmuls.registers[thread][i], reinterpret_cast<float*>(matmuls.sums[at.row])[at.column]);
        }
    }
}

// 16 of the depth by `lines`, from line `first` on. A chunk runs along whichever is contiguous.
template <int lines>
__attribute__((no_sanitize("address", "undefined"))) void read_operand(float* to, Described operand, int first,
                                                                       Reading& reading) {
    for (int k = 0; k < 16; k += operand.depth_down ? 1 : 8) {
        for (int line = 0; line < lines; line += operand.depth_down ? 8 : 1) {
            const auto* chunk = reinterpret_cast<const uint16_t*>(reading.read(operand.address(first + line, k)));
            auto* bits = reinterpret_cast<uint32_t*>(to + k * lines + line);
            for (int i = 0; i < 8; i++) bits[operand.depth_down ? i : i * lines] = uint32_t{chunk[i]} << 16;
        }
    }
}

// Constant indices need no sanitizer.
__attribute__((no_sanitize("address", "undefined"))) void multiply() {
    Matmuls& matmuls = own();
    const Matmuls::Operands& operands = matmuls.given[0];
    for (const Matmuls::Operands& other : matmuls.given) {
        if (other != operands) reject_thread("a warp's lanes give wgmma different operands");
    }
    if (!matmuls.holds_sums) {
        if (!matmuls.is_fenced) reject_thread("wgmma takes its registers with no wgmma.fence before it");
        for_each_sum(matmuls, [](const float& held, float& sum) { sum = held; });
        for (float* held : matmuls.registers) poison_words(held, registers_in_lane * sizeof(float));
    }
    matmuls.holds_sums = matmuls.has_uncommitted = true;

    static float a[16][16];
    static Row b[16];
    read_operand<16>(a[0], operands.a, static_cast<int>(threadIdx.x / 32 % 4 * 16), matmuls.uncommitted);
    read_operand<columns>(reinterpret_cast<float*>(b), operands.b, 0, matmuls.uncommitted);
    for (int i = 0; i < 16; i++) {
        for (int j = 0; j < columns / 8; j++) {
            Eight sum = operands.add ? matmuls.sums[i][j] : Eight{};
#pragma GCC unroll 16
            for (int k = 0; k < 16; k++) sum += a[k][i] * b[k][j];
            matmuls.sums[i][j] = sum;
        }
    }
}

}  // namespace

void fence_wgmma() {
    meet_warp({"wgmma.fence"}, [] { own().is_fenced = true; });
}

void wgmma_m64n256k16(float* d, Described a, Described b, bool add) {
    if (threadIdx.x / 128 >= blockDim.x / 128) reject_thread("wgmma needs a whole warpgroup");
    Matmuls& matmuls = own();
    if (matmuls.holds_sums && matmuls.registers[lane()] != d)
        reject_thread("wgmmas into two sets of registers at once are not emulated");
    matmuls.given[lane()] = {a, b, add};
    matmuls.registers[lane()] = d;
    meet_warp({"wgmma"}, multiply);
}

void commit_wgmmas() {
    meet_warp({"wgmma.commit_group"}, [] {
        own().groups.push_back(std::exchange(own().uncommitted, Reading("wgmma")));
        own().has_uncommitted = false;
    });
}

void wait_wgmmas(int pending) {
    static size_t left;
    left = pending;
    meet_warp({"wgmma.wait_group"}, [] {
        Matmuls& matmuls = own();
        for (; matmuls.groups.size() > left; matmuls.groups.pop_front()) matmuls.groups.front().end();
        if (!matmuls.holds_sums || !matmuls.groups.empty() || matmuls.has_uncommitted) return;
        for_each_sum(matmuls, [](float& held, const float& sum) { held = sum; });
        matmuls.holds_sums = matmuls.is_fenced = false;
    });
}

void end_wgmmas() {
    for (int warp = 0; warp < most_warps; warp++) {
        if (of_warp[warp].holds_sums) reject_thread("a warp ends without waiting for its wgmmas");
        of_warp[warp].is_fenced = false;
    }
}

}  // namespace titanite::simt
