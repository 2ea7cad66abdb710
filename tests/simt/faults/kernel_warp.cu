// Faults in the use of warp instructions. Their sound forms compare the emulator's instructions with plain loops.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "tests/simt/faults/fault.h"

namespace titanite::simt {
namespace {

using namespace cuda;

// Small whole numbers, which bf16 holds and fp32 adds exactly.
std::vector<int> some_numbers(int count) {
    std::vector<int> numbers(count);
    for (int i = 0; i < count; i++) numbers[i] = (i * i + 3 * i) % 23 - 11;
    return numbers;
}

template <auto kernel>
void expect_of(const Shape& shape, const std::vector<int>& given, const std::vector<int>& expected, bool planted) {
    Gpu gpu(0, {});
    gpu.take_memory(1 << 20);
    const Tensor in = gpu.upload(given, std::ssize(given));
    const Tensor out = gpu.upload(std::vector<int>(expected.size()), std::ssize(expected));
    launch<kernel>(gpu, shape, out.data<int>(), in.data<int>(), planted);
    if (gpu.download<int>(out) != expected) throw RunError("wrong answer");
}

// c += a b, all 16 x 16 and by rows. `in` holds a and then b, and c starts as a.
__global__ void product(int* c, const int* in, bool planted) {
    const int lane = threadIdx.x;
    auto* pairs = static_cast<uint32_t*>(dynamic_shared());
    for (int i = lane; i < 256; i += 32) pairs[i] = pack_bf16(in[2 * i], in[2 * i + 1]);
    __syncwarp();

    const uint32_t* row = pairs + 8 * (lane % 16) + 4 * (lane / 16);
    uint32_t a[4];
    uint32_t b[4];
    load_matrices(a, row);
    if (planted) {
        load_matrices(b, row + 128);
    } else {
        load_matrices_transposed(b, row + 128);
    }
    for (int half = 0; half < 2; half++) {
        const auto place = [&](int r) { return 16 * (lane / 4 + 8 * (r / 2)) + 8 * half + 2 * (lane % 4) + r % 2; };
        float sums[4];
        for (int r = 0; r < 4; r++) sums[r] = in[place(r)];
        mma(sums, a, b[2 * half], b[2 * half + 1]);
        for (int r = 0; r < 4; r++) c[place(r)] = sums[r];
    }
}

void multiply(bool planted) {
    const std::vector<int> in = some_numbers(512);
    std::vector<int> c(in.begin(), in.begin() + 256);
    for (int i = 0; i < 256; i++) {
        for (int k = 0; k < 16; k++) c[i] += in[i / 16 * 16 + k] * in[256 + 16 * k + i % 16];
    }
    expect_of<product>({1, 32, 1024}, in, c, planted);
}

constexpr int results = 6;

// They are added to zeros, so that a block that ran twice would show.
__global__ void across_lanes(int* out, const int* in, bool planted) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const int found[results]{__shfl_sync(~0U, in[i], planted ? 8 : 7),
                             static_cast<int>(__shfl_xor_sync(~0U, 0.5 * in[i], 5) * 2),
                             static_cast<int>(__shfl_up_sync(~0U, int64_t{in[i]} << 32, 3) >> 32),
                             static_cast<int>(__shfl_down_sync(~0U, static_cast<float>(in[i]), 2, 8)),
                             static_cast<int>(__ballot_sync(~0U, in[i])),
                             static_cast<int>(__match_any_sync(~0U, in[i]))};
    for (int r = 0; r < results; r++) atomicAdd(&out[results * i + r], found[r]);
}

void exchange_values(bool planted) {
    const Shape shape{12, 96};
    const std::vector<int> in = some_numbers(12 * 96);
    std::vector<int> expected;
    for (int i = 0; i < std::ssize(in); i++) {
        const int* warp = &in[i / 32 * 32];
        int votes = 0;
        int equals = 0;
        for (int other = 0; other < 32; other++) {
            votes |= (warp[other] != 0) << other;
            equals |= (warp[other] == in[i]) << other;
        }
        expected.insert(expected.end(),
                        {warp[7], in[i ^ 5], in[i % 32 < 3 ? i : i - 3], in[i % 8 < 6 ? i + 2 : i], votes, equals});
    }
    expect_of<across_lanes>(shape, in, expected, planted);
}

const bool added[]{
    add_fault("kernel: an operand of mma loaded the wrong way round", "wrong answer", multiply),
    add_fault("kernel: a shuffle from the wrong lane", "wrong answer", exchange_values),
};

}  // namespace
}  // namespace titanite::simt
