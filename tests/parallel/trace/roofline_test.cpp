// The time that `plan` gives a matmul of each shape.
#include <doctest/doctest.h>

#include "kernels/expert_gate_up.h"
#include "kernels/traffic.h"
#include "model/layers/fp8/operands.h"
#include "parallel/trace/hardware.h"

namespace titanite::test {
namespace {

struct Roofline {
    Tensor bf16(int64_t rows, int64_t columns) const { return device->empty(DType::bf16, rows, columns); }

    template <class Op>
    double seconds(const Op& op) const {
        OpInfo info = op.describe();
        info.op = &op;
        return gpu.kernel_seconds(info, bytes_moved(info));
    }

    template <class Op>
    double share(const Op& op) const {
        return static_cast<double>(op.describe().flops) / seconds(op) / gpu.flops;
    }

    Matmul matmul(int64_t m, int64_t n, int64_t k) const {
        return {bf16(m, n), bf16(m, k), bf16(n, k), MatmulForm::a_bt};
    }

    // Qwen3-30B-A3B's first matmul.
    GroupedMatmul experts(int64_t rows_each, MatmulForm form) const {
        const Tensor x = bf16(128 * rows_each, 2048), y = bf16(128 * rows_each, 1536);
        if (form == MatmulForm::a_bt) return {y, x, bf16(128 * 1536, 2048), form, offsets};
        return {device->empty(DType::fp32, 128 * 1536, 2048), y, x, form, offsets, true};
    }

    std::unique_ptr<Device> device = Device::null(Backend::cuda);
    Tensor offsets = device->empty(DType::int32, 129);
    Hardware gpu = usual_gpu.hardware(DType::bf16);
};

}  // namespace

TEST_CASE_FIXTURE(Roofline, "roofline: a matmul pays for whole waves, and for each tile's start and end") {
    const auto of_waves = [](double waves, double depth) {
        return doctest::Approx(3 + 1e6 * waves * 132 * 2 * 128 * 256 * (depth + 256) / (0.76 * 989e12));
    };
    CHECK(1e6 * seconds(matmul(132 * 128, 512, 8192)) == of_waves(2, 8192));
    CHECK(share(matmul(133 * 128, 256, 8192)) < 0.75 * share(matmul(132 * 128, 256, 8192)));
    CHECK(share(matmul(8192, 8192, 512)) < 0.75 * share(matmul(8192, 8192, 8192)));

    const Fp8Matrix a = fp8::empty(*device, Fp8Format::e4m3, 132 * 128, 8192, {true});
    const Fp8Matrix b = fp8::empty(*device, Fp8Format::e4m3, 512, 8192, {true});
    CHECK(1e6 * seconds(Fp8Matmul{bf16(132 * 128, 512), a, b}) == of_waves(2, 4096));
}

TEST_CASE_FIXTURE(Roofline, "roofline: thin matmuls and experts with few rows wait for memory") {
    const auto of_bytes = [](double bytes) { return doctest::Approx(3 + 1e6 * bytes / (0.8 * 3350e9)); };
    CHECK(1e6 * seconds(matmul(1, 65536, 4096)) == of_bytes(2.0 * (65536 * 4096 + 65536 + 4096)));
    CHECK(1e6 * seconds(experts(256, MatmulForm::at_b)) ==
          of_bytes(128.0 * (8 * 1536 * 2048 + 2 * 256 * (1536 + 2048))));
    CHECK(share(experts(256, MatmulForm::a_bt)) < 0.85 * share(experts(2048, MatmulForm::a_bt)));
}

TEST_CASE_FIXTURE(Roofline, "roofline: only Hopper hides the experts' gather and SwiGLU") {
    const GroupedMatmul alone = experts(2048, MatmulForm::a_bt);
    const ExpertGateUp fused{bf16(alone.out.rows(), 768),
                             alone.out,
                             bf16(32768, 2048),
                             alone.b,
                             offsets,
                             device->empty(DType::fp32, 32768, 8),
                             {device->empty(DType::int32, 32768, 8)}};
    CHECK(seconds(fused) < 1.01 * seconds(alone));
    gpu = gpu_models[0].hardware(DType::bf16);
    CHECK(seconds(fused) > 1.1 * seconds(alone));
}

}  // namespace titanite::test
