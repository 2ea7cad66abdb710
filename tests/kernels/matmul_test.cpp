// Matmuls against three plain loops.
#include "kernels/matmul.h"

#include <omp.h>

#include <cstdlib>

#include "kernels/cpu/lookahead.h"
#include "tests/support/program.h"
#include "tests/support/tensors.h"

namespace titanite::test {
namespace {

struct MatmulTest : KernelTest {
    std::vector<double> plain_matmul(const Matmul& op) {
        const std::vector<float> a = values(op.a), b = values(op.b), before = values(op.out);
        const std::vector<float> bias = op.bias ? values(op.bias) : std::vector<float>(op.out.columns());
        const int64_t rows = op.out.rows(), columns = op.out.columns(), depth = op.depth();
        const bool transposed = op.form == MatmulForm::at_b;
        std::vector<double> out(rows * columns);
        for (int64_t i = 0; i < rows; i++) {
            for (int64_t j = 0; j < columns; j++) {
                double sum = 0;
                for (int64_t k = 0; k < depth; k++) {
                    sum += static_cast<double>(a[transposed ? k * rows + i : i * depth + k]) *
                           b[op.form == MatmulForm::a_bt ? j * depth + k : k * columns + j];
                }
                out[i * columns + j] = op.scale * sum + (op.add ? before[i * columns + j] : bias[j]);
            }
        }
        return out;
    }

    // Some columns of a wider tensor.
    Tensor strided(int64_t rows, int64_t columns, DType dtype) {
        return random(rows, columns + 3, dtype).slice_columns(1, columns);
    }

    void check(const Matmul& op) {
        const std::vector<double> expected = plain_matmul(op);
        run(op);
        check_close(op.out, expected, tolerance_of(op.out.dtype()));
    }
};

}  // namespace

TEST_CASE_FIXTURE(MatmulTest, "matmul: all three matmuls, in both types, at awkward sizes") {
    const std::vector<std::array<int64_t, 3>> sizes{{1, 1, 1},  {1, 70, 33},    {33, 1, 70},    {70, 33, 1},
                                                    {17, 9, 5}, {131, 77, 301}, {40, 300, 270}, {1100, 1000, 3}};
    for (const DType dtype : {DType::fp32, DType::bf16}) {
        for (const auto& size : sizes) {
            const int64_t m = size[0], n = size[1], k = size[2];
            INFO(m, " x ", n, " x ", k, ", elements of ", size_of(dtype), " bytes");
            check({output(m, n, dtype), strided(m, k, dtype), random(n, k, dtype), MatmulForm::a_bt,
                   random(n, 1, dtype)});
            check({output(m, n), random(m, k, dtype), random(n, k, dtype), MatmulForm::a_bt});
            check({strided(m, n, dtype), random(m, k, dtype), strided(k, n, dtype), MatmulForm::a_b});
            check({output(m, n), random(k, m, dtype), random(k, n, dtype), MatmulForm::at_b});
            check({random(m, n), random(k, m, dtype), random(k, n, dtype), MatmulForm::at_b, {}, 1, true});
            check({output(m, n, dtype), random(m, k, dtype), random(k, n, dtype), MatmulForm::a_b, {}, 0.75F});
            check({strided(m, n, dtype), random(m, k, dtype), random(n, k, dtype), MatmulForm::a_bt, {}, 1, true});
        }
    }
}

// Depths of several slabs, odd and even, and outputs of several bands, strips and chunks.
TEST_CASE_FIXTURE(MatmulTest, "matmul: across the edges of slabs and bands") {
    const std::vector<std::array<int64_t, 3>> sizes{
        {13, 32, 1026}, {7, 19, 2051}, {20, 500, 512}, {7, 2100, 66}, {199, 16, 1030}};
    for (const DType dtype : {DType::fp32, DType::bf16}) {
        for (const auto& size : sizes) {
            const int64_t m = size[0], n = size[1], k = size[2];
            INFO(m, " x ", n, " x ", k, ", elements of ", size_of(dtype), " bytes");
            const Tensor shifted = random(m, k + 2, dtype).slice_columns(1, k);  // pairs of bf16 straddle words
            check({output(m, n, dtype), shifted, random(n, k, dtype), MatmulForm::a_bt, random(n, 1, dtype)});
            check({output(m, n), random(m, k, dtype), random(k, n, dtype), MatmulForm::a_b});
            check({random(m, n, dtype), random(m, k, dtype), random(k, n, dtype), MatmulForm::a_b, {}, 0.75F, true});
            check({output(m, n), random(k, m, dtype), random(k, n, dtype), MatmulForm::at_b});
            check({random(m, n), random(k, m, dtype), random(k, n, dtype), MatmulForm::at_b, {}, 0.75F, true});
        }
    }
}

// It adds, so a tile that two threads both took would show too.
TEST_CASE_FIXTURE(MatmulTest, "matmul: any number of threads gives the same bits") {
    const int usual = omp_get_max_threads();
    for (const DType dtype : {DType::fp32, DType::bf16}) {
        const Tensor a = random(70, 90, dtype), b = random(90, 2100, dtype);
        std::vector<float> first;
        for (const int threads : {1, 2, 3, 7}) {
            omp_set_num_threads(threads);
            const Tensor out = output(70, 2100);
            run(Matmul{out, a, b, MatmulForm::a_b});
            run(Matmul{out, a, b, MatmulForm::a_b, {}, 0.5F, true});
            if (first.empty()) first = values(out);
            CHECK(values(out) == first);
        }
    }
    omp_set_num_threads(usual);
}

TEST_CASE("lookahead: it asks once for each line that a region touches, and a region's parts cover it") {
    alignas(64) static constexpr std::array<float, 1024> memory{};
    const auto lines_in = [](const cpu::Region& region) {
        cpu::Lookahead ahead;
        ahead.add(region);
        int64_t lines = 0;
        for (auto run = ahead.take(2, 1); run.group_bytes > 0; run = ahead.take(2, 1)) lines += run.count;
        return lines;
    };
    CHECK(lines_in({}) == 0);
    CHECK(lines_in(cpu::Region::of(memory.data(), 64, 7, 32)) == 14);
    const auto straddling = cpu::Region::of(&memory[1], 64, 7, 32);
    CHECK(lines_in(straddling) == 21);
    std::vector<int64_t> lines;
    for (int part = -1; part <= 3; part++) lines.push_back(lines_in(straddling.part(part, 3)));
    CHECK(lines == std::vector<int64_t>{0, 9, 9, 3, 0});
}

// The same tests, built for AVX2. On a better processor that build leaves large matmuls to oneDNN, unless oneDNN is
// held back too.
TEST_CASE("matmuls and attention in a portable build") {
    const std::string tests = built_file("avx2/run_tests") + " --test-case='matmul:*,attention:*'";
    for (const std::string instructions : {"AVX2", "ALL"}) {
        INFO("oneDNN may use ", instructions);
        const std::string command = fmt::format("DNNL_MAX_CPU_ISA={} {}", instructions, tests);
        CHECK(std::system((command + " | grep -q '^[1-9][0-9]* passed, 0 failed'").c_str()) == 0);
    }
}

TEST_CASE_FIXTURE(MatmulTest, "matmul: no tokens leave a weight's gradient as it was, or make it zero") {
    const Tensor dw = random(4, 5);
    const std::vector<float> before = values(dw);
    run(Matmul{dw, random(0, 4), random(0, 5), MatmulForm::at_b, {}, 1, true});
    CHECK(values(dw) == before);
    run(Matmul{dw, random(0, 4), random(0, 5), MatmulForm::at_b});
    CHECK(values(dw) == std::vector<float>(20, 0));
}

TEST_CASE_FIXTURE(MatmulTest, "matmul: each expert multiplies its own rows by its own matrix") {
    const std::vector<int32_t> offsets{0, 0, 150, 151, 151, 200};
    for (const DType dtype : {DType::fp32, DType::bf16}) {
        const Tensor y = output(200, 70, dtype), x = random(200, 90, dtype), w = random(5 * 70, 90, dtype);
        run(GroupedMatmul{y, x, w, MatmulForm::a_bt, indices(offsets)});
        for (int e = 0; e < 5; e++) {
            const auto own = [&](const Tensor& tensor) {
                return tensor.slice_rows(offsets[e], offsets[e + 1] - offsets[e]);
            };
            check_close(own(y), plain_matmul({own(y), own(x), w.slice_rows(70 * e, 70), MatmulForm::a_bt}),
                        tolerance_of(dtype));
        }
    }
}

TEST_CASE_FIXTURE(MatmulTest, "matmul: shapes that do not fit are refused") {
    CHECK_THROWS_AS(run(Matmul{output(2, 3), random(2, 4), random(3, 5), MatmulForm::a_bt}), RunError);
}

}  // namespace titanite::test
