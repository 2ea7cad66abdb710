// The experts' two kernels on the emulator, and the choice between them.
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "kernels/cuda/grouped_matmul.h"
#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

// Whole numbers that are small enough for exact sums, and NaN from row `good` on.
struct WholeNumbers {
    WholeNumbers(int64_t rows, int64_t width, int64_t good) : columns(width), values(rows * width, NAN) {
        const Random random(rows + width, "whole numbers");
        for (int64_t i = 0; i < good * width; i++) values[i] = static_cast<float>(random.bits(i) % 5) - 2;
    }

    template <class T>
    std::vector<T> as() const {
        std::vector<T> result(values.size());
        std::ranges::transform(values, result.begin(), narrow<T>);
        return result;
    }

    template <class T>
    Tensor on(Gpu& gpu) const {
        return gpu.upload(as<T>(), std::ssize(values) / columns, columns);
    }

    int64_t columns;
    std::vector<float> values;
};

void check_grouped_kernels(Gpu& gpu, const std::vector<int32_t>& counts, int64_t inputs, int64_t outputs) {
    std::vector<int32_t> offsets(counts.size() + 1);
    std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
    const int64_t used = offsets.back(), rows = used + 70, stacked = std::ssize(counts) * outputs;
    const WholeNumbers x(rows, inputs, used), dy(rows, outputs, used), w(stacked, inputs, stacked);

    WholeNumbers y = dy, dx = x, dw = w, summed = w;
    for (WholeNumbers* result : {&y, &dx, &dw}) result->values.assign(result->values.size(), 0);
    for (size_t e = 0; e < counts.size(); e++) {
        for (int64_t t = offsets[e]; t < offsets[e + 1]; t++) {
            const float* x_row = &x.values[t * inputs];
            float* dx_row = &dx.values[t * inputs];
            for (int64_t o = 0; o < outputs; o++) {
                const float* w_row = &w.values[(e * outputs + o) * inputs];
                float* dw_row = &dw.values[(e * outputs + o) * inputs];
                float& sum = y.values[t * outputs + o];
                const float slope = dy.values[t * outputs + o];
                for (int64_t i = 0; i < inputs; i++) {
                    sum += x_row[i] * w_row[i];
                    dx_row[i] += slope * w_row[i];
                    dw_row[i] += slope * x_row[i];
                }
            }
        }
    }
    std::ranges::transform(w.values, dw.values, summed.values.begin(), std::plus());

    const auto compare = [&]<class T>(T, MatmulForm form, bool add, const WholeNumbers& a, const WholeNumbers& b,
                                      const WholeNumbers& out) {
        std::vector<T> expected = out.as<T>();
        if (form != MatmulForm::at_b) expected.resize(used * out.columns);
        const WholeNumbers before = add ? w : WholeNumbers(std::ssize(out.values) / out.columns, out.columns, 0);
        for (const std::string kernel : {"sm80", "thin", "sm90"}) {
            INFO(kernel, ", matmul ", static_cast<int>(form), ", add ", add, ", ", used, " x ", inputs, " -> ",
                 outputs);
            const GroupedMatmul op{before.on<T>(gpu),
                                   a.on<Bf16>(gpu),
                                   b.on<Bf16>(gpu),
                                   form,
                                   gpu.upload(offsets, std::ssize(offsets)),
                                   add};
            kernel == "sm90" ? cuda::grouped_matmul_sm90(gpu, op)
                             : cuda::grouped_matmul_sm80(gpu, op, kernel == "thin");
            CHECK((gpu.download<T>(op.out.slice_rows(0, std::ssize(expected) / out.columns)) == expected));
        }
    };
    compare(Bf16{}, MatmulForm::a_bt, false, x, w, y);
    compare(Bf16{}, MatmulForm::a_b, false, dy, w, dx);
    compare(float{}, MatmulForm::at_b, false, dy, x, dw);
    compare(float{}, MatmulForm::at_b, true, dy, x, summed);
}

// Every third choice has no slot. The outputs start alike, and so must end alike in their unused rows too.
void check_fused_gate_up(Gpu& gpu, const std::vector<int32_t>& counts, int64_t inputs, int64_t inner) {
    std::vector<int32_t> offsets(counts.size() + 1);
    std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
    const int64_t used = offsets.back(), rows = used + 70, tokens = used / 2 + 1;
    std::vector<int32_t> slots(3 * tokens, -1);
    for (int32_t slot = 0; slot < used; slot++) slots[slot % tokens * 3 + slot / tokens * 2] = used - 1 - slot;
    const int64_t stacked = std::ssize(counts) * 2 * inner;

    for (const std::string wanted : {"both", "hidden", "gate_up"}) {
        INFO(wanted, ", ", used, " x ", inputs, " -> ", inner);
        const auto result_of = [&](void (*kernel)(Gpu&, const ExpertGateUp&)) {
            const Tensor out = WholeNumbers(rows, 3 * inner, 0).on<Bf16>(gpu);
            kernel(gpu, {wanted != "gate_up" ? out.slice_columns(0, inner) : Tensor(),
                         wanted != "hidden" ? out.slice_columns(inner, 2 * inner) : Tensor(),
                         WholeNumbers(tokens, inputs, tokens).on<Bf16>(gpu),
                         WholeNumbers(stacked, inputs, stacked).on<Bf16>(gpu),
                         gpu.upload(offsets, std::ssize(offsets)),
                         WholeNumbers(tokens, 3, tokens).on<float>(gpu),
                         {gpu.upload(slots, tokens, 3)}});
            return gpu.download<Bf16>(out);
        };
        CHECK((result_of(cuda::expert_gate_up_fused) == result_of(cuda::expert_gate_up_unfused)));
    }
}

int64_t launches_in(const fs::path& log, const std::string& kernel) {
    const std::string text = read_file(log);
    int64_t count = 0;
    for (size_t at = 0; (at = text.find(kernel, at + 1)) != std::string::npos;) count++;
    return count;
}

}  // namespace

TEST_CASE("gpu experts: both kernels are exact on ragged groups, whatever lies in unused rows and in the output") {
    Gpu gpu(0, {});
    gpu.take_memory(64 << 20);
    check_grouped_kernels(gpu, {0, 0}, 8, 8);
    check_grouped_kernels(gpu, {0, 1, 63, 64, 65, 0, 129, 193, 256, 257, 0}, 16, 24);
    check_grouped_kernels(gpu, {3, 17}, 328, 264);
    for (uint64_t seed = 0; seed < 3; seed++) {
        const Random random(seed, "groups");
        std::vector<int32_t> counts(1 + random.bits(0) % 5);
        for (size_t e = 0; e < counts.size(); e++) counts[e] = random.bits(3 + e) % (e % 2 == 0 ? 400 : 3);
        check_grouped_kernels(gpu, counts, 8 + random.bits(1) % 20 * 8, 8 + random.bits(2) % 20 * 8);
    }
}

TEST_CASE("gpu experts: the fused gather and SwiGLU give the bits of three kernels, for any depth and ragged groups") {
    Gpu gpu(0, {});
    gpu.take_memory(64 << 20);
    check_fused_gate_up(gpu, {0, 0}, 8, 8);
    check_fused_gate_up(gpu, {0, 1, 63, 65, 0, 129, 257, 0}, 16, 24);
    check_fused_gate_up(gpu, {5, 0, 2}, 128, 128);
    check_fused_gate_up(gpu, {3, 17}, 328, 200);
}

TEST_CASE("gpu experts: training in bf16 through Hopper's kernel takes transformers' steps, alone and with --ep") {
    for (const int ranks : {1, 2}) {
        const Scratch scratch;
        ReferenceCase("vl-moe").check_first_steps(
            2, ranks, on_gpu + words_of("--dtype bf16 --no-check --ep " + std::to_string(ranks)),
            emulated({"TITANITE_SIMT_LOG=" + (scratch / "log-").string()}));
        CHECK(launches_in(scratch / "log-0", "grouped_matmul_kernel") == 4);  // which the first use compares it with
        CHECK(launches_in(scratch / "log-0", "grouped_matmul_sm90_kernel") > 4);
        CHECK(launches_in(scratch / "log-0", "invert_slots_kernel") > 1);
        CHECK(launches_in(scratch / "log-0", "expert_swiglu_kernel") == 1);  // likewise
    }
}

TEST_CASE("gpu experts: a wrong kernel for Hopper gives way to the other, with a warning") {
    const Words last_rung = on_gpu + words_of("--ladder experts --kernel product --model tiny-text --micro-tokens 2");
    for (const std::string form : {"0", "1", "2"}) {
        const std::string broken = "TITANITE_SIMT_BREAK=grouped_matmul_sm90_kernel<(MatmulForm)" + form;
        check_mentions(succeed(Words{"microbench"} + last_rung, 1, emulated({broken})).errors,
                       {"fall back", "gave a wrong result"});
    }
    const Words fused = Words{"check"} + on_gpu + words_of("--kernel expert_gate_up --dtype bf16 --threads 1");
    check_mentions(succeed(fused, 1, emulated({"TITANITE_SIMT_BREAK=Bf16, true>"})).errors,
                   {"gather and SwiGLU fall back", "gave a wrong result"});
}

TEST_CASE("gpu experts: a later GPU does not try Hopper's kernel") {
    const Words words = Words{"check"} + on_gpu + words_of("--kernel grouped_matmul --dtype bf16 --threads 1");
    CHECK(succeed(words, 1, emulated({"TITANITE_SIMT_ARCH=120"})).errors.find("fall back") == std::string::npos);
}

}  // namespace titanite::test
