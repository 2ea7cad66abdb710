// Attention by way of cuDNN's stand-in: its results against the CPU's, and which calls go that way.
#include <cmath>

#include "core/random.h"
#include "kernels/attention.h"
#include "kernels/cuda/gpu.h"
#include "tests/simt/cudnn_controls.h"
#include "tests/support/program.h"

namespace titanite::test {
namespace {

using enum AttentionKernels;

struct Shape {
    int64_t heads, key_heads, d;
    std::vector<int32_t> lengths;
    bool causal = true;
    int64_t margin = 0;  // columns to the left of every tensor
    DType dtype = DType::bf16;
};

// The same numbers on any device. Outputs and margins start as numbers too, so a stray write shows.
class Problem {
public:
    Problem(Device& device, const Shape& shape) : device_(device), shape_(shape) {
        std::vector<int32_t> offsets{0};
        for (const int32_t length : shape.lengths) offsets.push_back(offsets.back() + length);
        const Tensor uploaded = device.upload(offsets, std::ssize(offsets));
        const int64_t longest = *std::max_element(shape.lengths.begin(), shape.lengths.end());
        const auto operand = [&](int64_t heads) { return random(offsets.back(), heads * shape.d); };
        const AttentionForward forward{operand(shape.heads),     device.empty(DType::fp32, offsets.back(), shape.heads),
                                       operand(shape.heads),     operand(shape.key_heads),
                                       operand(shape.key_heads), {uploaded, uploaded, shape.causal, longest}};
        op = {operand(shape.heads), operand(shape.key_heads), operand(shape.key_heads), operand(shape.heads), forward};
    }

    void run() const {
        device_.run(op.forward);
        device_.run(op);
    }

    void check_against(const Problem& expected) const {
        check_close(values(op.forward.lse), expected.values(expected.op.forward.lse), 1e-5);
        // Both sides round their results, and cuDNN its p. dq and dk also go through the rounded `out`, in a
        // difference of larger numbers.
        const double tolerances[]{1.2e-2, 0, 0, 0, 4e-2, 4e-2, 1.2e-2, 0};
        for (size_t i = 0; i < wholes_.size(); i++) {
            INFO("tensor ", i, " of out, q, k, v, dq, dk, dv, dout");
            check_close(values(wholes_[i]), expected.values(expected.wholes_[i]), tolerances[i]);
        }
    }

    AttentionBackward op;

private:
    Tensor random(int64_t rows, int64_t columns) {
        with_float_type(shape_.dtype, [&]<class T>(T) {
            std::vector<T> numbers(rows * (shape_.margin + columns));
            for (T& number : numbers) number = narrow<T>(random_.normal(draws_++));
            wholes_.push_back(device_.upload(numbers, rows, shape_.margin + columns));
        });
        return wholes_.back().slice_columns(shape_.margin, columns);
    }

    std::vector<float> values(const Tensor& tensor) const {
        std::vector<float> wide;
        with_float_type(tensor.dtype(), [&]<class T>(T) {
            for (const T number : device_.download<T>(tensor)) wide.push_back(widen(number));
        });
        return wide;
    }

    static void check_close(const std::vector<float>& actual, const std::vector<float>& expected, double tolerance) {
        double squares = 0;
        for (const double value : expected) squares += value * value;
        const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
        for (size_t i = 0; i < actual.size(); i++) {
            if (std::abs(actual[i] - expected[i]) <= tolerance * (std::abs(expected[i]) + typical)) continue;
            FAIL("element ", i, " is ", actual[i], ", expected ", expected[i]);
        }
    }

    Device& device_;
    Shape shape_;
    std::vector<Tensor> wholes_;
    Random random_{1, "cuDNN tests"};
    uint64_t draws_ = 0;
};

struct CudnnTest {
    CudnnTest() {
        gpu.take_memory(64 << 20);
        seen = {};
    }
    ~CudnnTest() { seen = {}; }

    // Runs both passes, checks them, and says which of them cuDNN ran.
    std::string passes(AttentionKernels forward, AttentionKernels backward, const Shape& shape) {
        const simt::CudnnControls before = seen;
        const Problem expected(*cpu, shape);
        const Problem problem(gpu, shape);
        expected.run();
        gpu.settings.attention = forward;
        gpu.run(problem.op.forward);
        gpu.settings.attention = backward;
        gpu.run(problem.op);
        problem.check_against(expected);
        return std::string(seen.forwards - before.forwards, 'f') + std::string(seen.backwards - before.backwards, 'b');
    }
    std::string passes(AttentionKernels setting) { return passes(setting, setting, small); }
    std::string refusal() {
        return input_error([&] { passes(cudnn); });
    }

    Gpu gpu{0, {}};
    const std::unique_ptr<Device> cpu = Device::cpu(64 << 20, 1);
    simt::CudnnControls& seen = simt::cudnn_controls();
    const Shape small{2, 1, 16, {5, 20}};
    const int architecture = gpu.facts().architecture;
    const bool is_data_centre = architecture == 90 || architecture == 100;
};

}  // namespace

TEST_CASE_FIXTURE(CudnnTest, "cudnn: equals the CPU at awkward sizes") {
    std::vector<int32_t> many(70);
    for (size_t i = 0; i < many.size(); i++) many[i] = static_cast<int32_t>(i * i % 5);
    const std::vector<Shape> shapes{
        {4, 2, 16, {1, 64, 129, 3}},      // in place
        {2, 2, 128, {33}, true, 8},       // in place in the forward alone
        {2, 2, 72, {4, 36}, false, 8},    // padded, 16 bytes at a time
        {3, 1, 10, {7, 1, 30}, true, 1},  // padded, one number at a time
        {20, 20, 8, {2, 9}, false},       // a row longer than a block of threads
        {2, 1, 32, {17, 2}, true, 3},     // misaligned
        {2, 1, 16, {1}},                  // one token
        {2, 1, 16, {0, 6, 0, 0, 11, 0}},  // empty sequences
        {1, 1, 16, many, false},          // more sequences than a warp has lanes, some of them empty
    };
    for (const Shape& shape : shapes) {
        INFO(shape.heads, " heads of ", shape.d, " in ", shape.lengths.size(), " sequences");
        CHECK(passes(cudnn, cudnn, shape) == "fb");
    }
}

TEST_CASE_FIXTURE(CudnnTest, "cudnn: either forward can be followed by either backward") {
    const Shape shape{4, 2, 24, {19, 40}, true, 8};
    CHECK(passes(cudnn, native, shape) == "f");
    CHECK(passes(native, cudnn, shape) == "b");
}

TEST_CASE_FIXTURE(CudnnTest, "cudnn: each setting takes its path") {
    CHECK(passes(native).empty());
    CHECK(seen.builds == 0);
    CHECK(passes(automatic) == (is_data_centre ? "fb" : ""));
    CHECK(passes(cudnn) == "fb");
    CHECK(passes(automatic, automatic, {2, 1, 16, {5, 20}, true, 0, DType::fp32}).empty());
    CHECK(seen.deterministic_backwards == 0);

    gpu.settings.deterministic = true;
    CHECK(passes(automatic) == (architecture == 100 ? "fb" : architecture == 90 ? "f" : ""));
    if (is_data_centre) {
        CHECK(passes(cudnn) == "fb");
        CHECK(seen.deterministic_backwards == (architecture == 100 ? 2 : 1));
    } else {
        check_mentions(refusal(), {"--deterministic", "--attention native"});
    }
}

TEST_CASE_FIXTURE(CudnnTest, "cudnn: keys with offsets of their own are left to our kernels") {
    gpu.settings.attention = cudnn;
    Problem problem(gpu, small);
    problem.op.forward.sequences.key_offsets = gpu.upload(std::vector{0, 5, 25}, 3);
    gpu.run(problem.op.forward);
    CHECK(seen.forwards == 0);
}

TEST_CASE_FIXTURE(CudnnTest, "cudnn: what it cannot do falls back, or is refused if cuDNN was asked for") {
    std::string cause;
    SUBCASE("an old version") {
        seen.version = 91002;
        cause = "9.10.2, older than 9.18.1";
    }
    SUBCASE("no engine") {
        seen.declines = true;
        cause = "no engine takes this graph";
    }
    SUBCASE("a huge workspace") {
        seen.extra_workspace_bytes = int64_t{1} << 30;
        cause = "GiB of scratch";
    }
    CHECK(passes(automatic).empty());
    const int builds = seen.builds;
    CHECK(passes(automatic).empty());
    CHECK(seen.builds == builds);
    check_mentions(refusal(), {cause, "--attention native"});
}

TEST_CASE_FIXTURE(CudnnTest, "cudnn: only when asked for does it take more scratch than is declared") {
    seen.extra_workspace_bytes = 1 << 20;
    CHECK(passes(automatic).empty());
    CHECK(passes(cudnn) == "fb");
}

TEST_CASE_FIXTURE(CudnnTest, "cudnn on Hopper: scratch stays within what is declared") {
    const Tensor all_outside_the_arena = gpu.scratch(DType::uint8, (64 << 20) - Arena::alignment);
    DType dtype = DType::bf16;
    SUBCASE("by cuDNN") {}
    SUBCASE("by our kernels") { dtype = DType::fp32; }
    const Problem problem(gpu, {4, 2, 72, {100, 60}, true, 8, dtype});
    const auto check_scratch = [&](const auto& op) {
        gpu.run(op);
        const int64_t taken = gpu.arena().peak() - gpu.arena().used();
        CHECK(taken <= op.describe().gpu_scratch_bytes);
        CHECK(taken >= op.describe().gpu_scratch_bytes / 2);
    };
    check_scratch(problem.op.forward);
    check_scratch(problem.op);
}

TEST_CASE_FIXTURE(CudnnTest, "cudnn on Hopper: micro-batches of different sizes share their plans") {
    for (const std::vector<int32_t>& lengths : {std::vector{3}, {200, 1}, {9, 8, 7, 6, 5, 4, 3, 2}})
        CHECK(passes(automatic, automatic, {1, 1, 16, lengths, false}) == "fb");
    CHECK(seen.builds == 2);
    for (const std::vector<int32_t>& lengths : {std::vector{1025}, std::vector(9, 4), std::vector(129, 16)})
        CHECK(passes(automatic, automatic, {1, 1, 16, lengths, false}) == "fb");
    CHECK(seen.builds == 8);
}

TEST_CASE("other GPUs pass the tests of cudnn too") {
    for (const std::string architecture : {"80", "100", "120"}) {
        const Outcome outcome =
            attempt({"--test-case=cudnn: *"}, 1, {use_program("run_tests"), "TITANITE_SIMT_ARCH=" + architecture});
        INFO("sm_", architecture, ":\n", outcome.out, outcome.errors);
        CHECK(outcome.status == 0);
        CHECK(outcome.out.find(" 0 passed") == std::string::npos);

        if (architecture == "100") check_mentions(outcome.errors, {"warning: attention falls back from cuDNN"});
    }
}

}  // namespace titanite::test
