// What the warp instructions and cp.async do.
//
// Each lane puts its operands in their place in a whole matrix, the last to come does the warp's work, and each takes
// its part of the result. Each warp has its own, since another may run while one of its lanes waits at an mbarrier.
#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/simt/runtime.h"
#include "tests/simt/threads.h"

namespace titanite::simt {
namespace {

struct {
    uint64_t given[32];
    uint64_t taken[32];
} all_values[most_warps];

struct {
    const void* rows[32];
    uint16_t matrices[4][8][8];
} all_loads[most_warps];

using Row = float __attribute__((vector_size(32)));

struct {
    float a[16][16];
    Row b[16];
    Row c[16];
    Row d[16];
} all_matmuls[most_warps];

float low_half(uint32_t pair) { return std::bit_cast<float>(pair << 16); }
float high_half(uint32_t pair) { return std::bit_cast<float>(pair & 0xffff0000); }

// Constant indices need no sanitizer.
__attribute__((no_sanitize("address", "undefined"))) void multiply() {
    auto& matmul = all_matmuls[warp_in_cluster()];
    for (int i = 0; i < 16; i++) {
        Row sum = matmul.c[i];
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) sum += matmul.a[i][k] * matmul.b[k];
        matmul.d[i] = sum;
    }
}

struct Copy {
    void* shared;
    uint4 bytes;
    int groups_since;  // 0 until it is committed
};

std::vector<Copy>& copies_of_thread() {
    static auto* copies = new std::vector<Copy>[32 * most_warps];
    return copies[32 * warp_in_cluster() + lane()];
}
int64_t copies_in_flight = 0;

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

[[noreturn]] void reject_address(const char* what, const void* pointer, const char* memory) {
    if (is_aligned(pointer)) reject_thread(fmt::format("{} ({}) is not in {} memory", what, pointer, memory));
    reject_thread(fmt::format("{} ({}) is not aligned to 16 bytes", what, pointer));
}

void require_shared_row(const char* what, const void* row) {
    if (!is_aligned(row) || !is_shared_memory(row, 16)) reject_address(what, row, "shared");
}

}  // namespace

const uint64_t* exchange(const char* name, unsigned mask, uint64_t value) {
    if (mask != ~0U) reject_thread(fmt::format("{} has the mask {:#x}, and only full ones are emulated", name, mask));
    all_values[warp_in_cluster()].given[lane()] = value;
    meet_warp({name}, [] {
        auto& values = all_values[warp_in_cluster()];
        std::memcpy(values.taken, values.given, sizeof(values.taken));
    });
    return all_values[warp_in_cluster()].taken;
}

// The source is read at once, and the destination is poison until the wait.
void start_copy(void* shared, const void* global, int bytes) {
    if (bytes < 0 || bytes > 16) reject_thread(fmt::format("cp.async has a source size of {}, not 0 to 16", bytes));
    require_shared_row("the destination of cp.async", shared);
    if (!is_aligned(global) || (bytes > 0 && !is_device_memory(global, bytes)))
        reject_address("the source of cp.async", global, "device");
    for (const Copy& other : copies_of_thread()) {
        if (other.shared == shared && other.groups_since == 0)
            reject_thread("two cp.async of one group have the same destination");
    }
    Copy& copy = copies_of_thread().emplace_back(Copy{shared});
    if (bytes > 0) std::memcpy(&copy.bytes, global, bytes);
    poison(shared, 16);
    copies_in_flight++;
}

void commit_group() {
    for (Copy& copy : copies_of_thread()) copy.groups_since++;
}

void wait_group(int pending) {
    std::vector<Copy>& copies = copies_of_thread();
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->groups_since > pending; ++copy) std::memcpy(copy->shared, &copy->bytes, 16);
    copies_in_flight -= copy - copies.begin();
    copies.erase(copies.begin(), copy);
}

void end_copies() {
    if (copies_in_flight == 0) return;
    copies_in_flight -= std::ssize(copies_of_thread());
    copies_of_thread().clear();
}

void ldmatrix(uint32_t* registers, const void* row, bool transposed, int line) {
    const int g = lane() / 4;
    const int t = lane() % 4;
    require_shared_row("a row of ldmatrix", row);
    auto& own = all_loads[warp_in_cluster()];
    own.rows[lane()] = row;
    meet_warp({transposed ? "ldmatrix.trans" : "ldmatrix", line}, [] {
        auto& load = all_loads[warp_in_cluster()];
        for (int i = 0; i < 32; i++) std::memcpy(load.matrices[i / 8][i % 8], load.rows[i], 16);
    });
    for (int j = 0; j < 4; j++) {
        const auto& matrix = own.matrices[j];
        const uint32_t first = transposed ? matrix[2 * t][g] : matrix[g][2 * t];
        const uint32_t second = transposed ? matrix[2 * t + 1][g] : matrix[g][2 * t + 1];
        registers[j] = first | second << 16;
    }
}

void mma_m16n8k16(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, int line) {
    auto& matmul = all_matmuls[warp_in_cluster()];
    const int g = lane() / 4;
    const int t = lane() % 4;
#pragma GCC unroll 4
    for (int r = 0; r < 4; r++) {
        float* pair = &matmul.a[g + 8 * (r % 2)][2 * t + 8 * (r / 2)];
        pair[0] = low_half(a[r]);
        pair[1] = high_half(a[r]);
        matmul.c[g + 8 * (r / 2)][2 * t + r % 2] = c[r];
    }
    matmul.b[2 * t][g] = low_half(b0);
    matmul.b[2 * t + 1][g] = high_half(b0);
    matmul.b[2 * t + 8][g] = low_half(b1);
    matmul.b[2 * t + 9][g] = high_half(b1);
    meet_warp({"mma", line}, multiply);
#pragma GCC unroll 4
    for (int r = 0; r < 4; r++) c[r] = matmul.d[g + 8 * (r / 2)][2 * t + r % 2];
}

}  // namespace titanite::simt
