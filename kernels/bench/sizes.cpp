#include "kernels/bench/sizes.h"

namespace titanite::bench {
namespace {

// Many experts, most with a few rows and some with none.
std::vector<int64_t> uneven(int64_t experts, int64_t most) {
    std::vector<int64_t> counts(experts);
    for (int64_t e = 0; e < experts; e++) counts[e] = e % 5 == 0 ? 0 : Random(0, "counts").bits(e) % (most + 1);
    return counts;
}

// Every operation that works row by row. `variant` goes through the optional tensors and the other forms.
void add_row_cases(Cases& cases, int64_t rows, int64_t width, int variant) {
    const bool odd = variant % 2 == 1;
    const bool second_pair = variant / 2 % 2 == 1;
    cases.zero(rows * width);
    cases.copy(rows, width, odd, second_pair);
    cases.add(rows, width, odd);
    cases.sum_parts(1 + variant % 5, rows, width);
    cases.add_row_sum(rows, width);
    cases.optimizer(rows * width);
    cases.swiglu(rows, width);
    cases.gelu(rows, width, odd ? Gelu::erf : Gelu::tanh, second_pair);
    cases.norm(rows, width, odd, second_pair, variant % 4 == 2 ? 1 : 0);
    cases.gate(rows, width, odd);
    cases.cross_entropy(rows, width, variant % 4 != 2);
    cases.split_cross_entropy(rows, {width, width}, variant % 2, variant % 4 != 2);
    cases.embedding(rows, rows / 2 + 1, width);
    cases.add_to_rows(rows, rows + 3, width);
    cases.normalize_pixels(rows, 3 * width);
    cases.dispatch(rows, 1 + variant % 3, width, odd ? 3 : 1);
    cases.expert_swiglu(rows, 1 + variant % 3, width, odd ? 3 : 1);
}

// Widths allow 128-bit loads here, so that one tensor at a time can forbid them.
void add_misaligned_cases(Cases& cases, const Implementations& attention) {
    cases.treatment = {.layouts = {Layout::odd_start, Layout::odd_stride}};
    add_row_cases(cases, 2, 16, 3);
    cases.copy(2, 16, true, false);
    cases.copy(2, 16, false, true);
    cases.copy(2, 16);
    cases.add(2, 16, false);
    cases.gelu(2, 16, Gelu::tanh, false);
    cases.rope_table(2, 16, 3);
    cases.rope(2, {2, 1, 128}, true);
    cases.rope(2, {2, 1, 32}, true, 16, 1);
    cases.gate(2, 16, false);
    cases.conv({5}, 16, 4);
    cases.head_norm(2, 2, 16, true);
    cases.delta_rule({3}, {1, 1, 16, 16});
    cases.positions({{2, 2}}, 2, 16);
    cases.router(2, 8, 4, true);
    cases.sort_by_expert(2, 8, 4);
    cases.balance({2}, 8, 4);
    cases.linear(8, 16, 24, true);
    cases.grouped_linear({3, 5}, 16, 24);
    cases.dequantize(2, 64);
    cases.dot_interaction(2, 2, 16);
    cases.cross(2, 16);
    cases.relu(2, 16);
    cases.newton_schulz(2, 8, 8);
    for (const auto& implementation : attention) {
        cases.treatment.attention = implementation;
        cases.attention({{5}}, {2, 1, 16}, true);
    }
}

void add_awkward_delta_net(Cases& cases) {
    cases.conv({}, 16, 4);
    cases.conv({1, 2, 0, 3, 4}, 8, 4);
    cases.conv({31, 33, 66}, 20, 3);
    cases.conv({2, 35}, 263, 1);
    cases.conv({40, 7}, 516, 8);
    for (const bool gated : {true, false}) {
        cases.head_norm(0, 2, 16, gated);
        cases.head_norm(70, 3, 8, gated);
        for (const int64_t size : {2, 10, 36, 128, 264}) cases.head_norm(3, 3, size, gated);
    }
    for (const int64_t rows : {0, 1, 1100}) cases.delta_gates(rows, 3);
    cases.delta_gates(9, 16, 60);  // exponentials overflow
    add_awkward_delta_rule(cases);
    cases.delta_rule({1, 66}, {1, 2, 16, 24}, true);
}

void add_awkward_recommender(Cases& cases) {
    cases.bags(0, 2, 5, 16);
    cases.bags(3, 0, 0, 8);  // a rank's part of a table may have no rows, or no columns
    cases.bags(9, 2, 7, 0);
    cases.bags(7, 3, 1, 1);
    cases.bags(20, 4, 300, 7);
    cases.bags(5, 3, 40, 136);
    cases.bags(150, 8, 70000, 4);  // three passes of the sort, two of its tiles, and rows that fill windows
    cases.bags(100, 5, 2, 8);
    cases.dot_interaction(0, 2, 16);
    cases.dot_interaction(3, 1, 1);
    cases.dot_interaction(2, 26, 16);
    cases.dot_interaction(5, 4, 7);
    cases.dot_interaction(1, 33, 372);  // more pairs than threads, and more columns than shared memory holds
    for (const auto& [rows, width] : {std::pair{0, 16}, {1, 1}, {5, 36}, {3, 129}, {33, 64}}) {
        cases.cross(rows, width);
        cases.relu(rows, width);
        cases.binary_cross_entropy(rows * width, rows != 5, rows == 3 ? 60 : 3);
    }
}

// Heads of 256, and windows narrower and wider than a tile. cuDNN takes the first on only some GPUs, and the second
// never.
void add_wide_and_windowed_attention(Cases& cases) {
    if (cases.treatment.attention == AttentionKernels::cudnn) return;
    cases.attention({{67}, {3}}, {2, 1, 256}, true);
    cases.attention({{35}}, {1, 1, 136}, true);
    cases.attention({{2}, {70}}, {2, 1, 16}, true, 0, 1);
    cases.attention({{200}, {9}}, {2, 1, 16}, true, 0, 10);
    cases.attention({{270}}, {1, 1, 16}, true, -150, 70);
    cases.attention({{1, 130}, {40, 100}}, {2, 1, 32}, true, 0, 33);
}

}  // namespace

void add_awkward_delta_rule(Cases& cases) {
    cases.delta_rule({}, {1, 1, 16, 16});
    cases.delta_rule({1, 0, 2}, {2, 2, 8, 8});
    cases.delta_rule({63, 65}, {1, 3, 10, 7});
    cases.delta_rule({5, 192}, {1, 1, 32, 16});
    cases.delta_rule({70}, {1, 2, 72, 72});
    cases.delta_rule({66}, {1, 1, 128, 128});
}

void add_awkward_attention(Cases& cases) {
    cases.attention({}, {2, 1, 16}, true);
    cases.attention({{1}}, {2, 2, 64}, true);
    cases.attention({{1}, {1}, {2}, {1}}, {2, 2, 32}, false);
    cases.attention({{15}, {16}, {17}, {1}}, {4, 2, 8}, true);
    cases.attention({{33}, {70}}, {3, 1, 10}, true);
    cases.attention({{7}, {67}}, {2, 2, 10}, false);
    cases.attention({{63}, {64}, {65}}, {2, 1, 32}, true);
    cases.attention({{129}, {31}}, {1, 1, 64}, false);
    cases.attention({{4}, {68}}, {2, 2, 72}, false);
    cases.attention({{32}, {35}}, {1, 1, 80}, true);
    cases.attention({{131}, {3}}, {2, 1, 128}, true);
    cases.attention({{260}, {128}}, {1, 1, 16}, true);
    cases.attention({{3}, {18}}, {1, 1, 100}, false);
    cases.attention(std::vector<Length>(35, {2}), {1, 1, 16}, true);  // more sequences than a warp has lanes
    cases.attention({{1, 130}}, {4, 2, 32}, true);
    cases.attention({{5, 69}, {66, 100}, {3}}, {2, 1, 16}, true);
    cases.attention({{1, 9}, {0, 31}, {0, 0}, {0, 40}, {12}, {0, 28}}, {4, 2, 16}, true);  // a KV cache's slots
    cases.attention({{3, 70}, {20, 21}}, {2, 2, 16}, false);
    // exp(-lse) overflows here, and makes a NaN of any key outside the sequence that is not masked.
    cases.attention({{64}, {9}}, {2, 1, 64}, true, -150);
    cases.attention({{70}}, {1, 1, 64}, false, -150);
    cases.attention({{64}, {192}}, {1, 1, 64}, false, -150);  // cuDNN's NaN on Hopper: no mask, 64 beyond 128 n
}

void add_awkward_cases(Cases& cases, const Implementations& attention) {
    cases.treatment = {.layouts = {Layout::dense, Layout::padded}};
    constexpr std::pair<int64_t, int64_t> shapes[]{{0, 16},  {1, 1},    {1, 8},    {3, 7},   {5, 36},   {7, 129},
                                                   {33, 64}, {9, 1152}, {2, 1031}, {67, 24}, {2, 4616}, {1, 12296}};
    int variant = 0;
    for (const auto& [rows, width] : shapes) add_row_cases(cases, rows, width, variant++);
    for (const int64_t width : {72, 33}) {
        for (int form = 0; form < 4; form++) cases.norm(3, width, form % 2 == 1, form >= 2);
    }
    cases.swiglu(4, 64, 60);  // exponentials overflow
    for (const Gelu form : {Gelu::erf, Gelu::tanh}) cases.gelu(4, 64, form, false, 60);
    cases.norm(3, 6152, true, true);
    cases.norm(300, 16, true, true);
    cases.add_row_sum(1100, 10);
    cases.optimizer(70001);
    cases.newton_schulz(1, 1, 1);
    cases.newton_schulz(3, 7, 5);
    cases.newton_schulz(2, 12, 20, 1e-10);  // shorter than the least length
    cases.newton_schulz(40, 8, 16);
    cases.newton_schulz(1, 72, 520);
    cases.copy(1001, 1, true);
    cases.cross_entropy(5, 151936, true);
    cases.cross_entropy(3, 50257, true, 100);
    cases.cross_entropy(7, 300, false, -100);
    for (size_t part = 0; part < 5; part++) cases.split_cross_entropy(7, {0, 40, 1, 23, 0}, part, true);
    cases.split_cross_entropy(7, {300}, 0, true, -100);
    cases.split_cross_entropy(3, {8, 37984, 16}, 1, true, 100);
    cases.dpo_weights({});
    cases.dpo_weights({1, 1, 300, 7, 40, 129, 5, 0});
    cases.embedding(300, 5, 40);
    cases.embedding(1100, 2000, 8);
    cases.dispatch(5, 8, 264);
    cases.expert_swiglu(5, 8, 264);

    for (const int64_t rows : {0, 1, 37}) cases.rope_table(rows, rows == 1 ? 10 : 128, rows == 1 ? 1 : 3);
    cases.rope_table(19, 72, 4);
    for (const bool with_norm : {true, false}) {
        cases.rope(0, {2, 1, 16}, with_norm);
        cases.rope(1, {1, 1, 8}, with_norm);
        cases.rope(70, {2, 1, 16}, with_norm);
        for (const int64_t size : {10, 32, 64, 72, 80, 126}) cases.rope(5, {3, 2, size}, with_norm);
        cases.rope(3, {32, 4, 128}, with_norm);
        for (const int64_t unturned : {192, 250, 256}) cases.rope(3, {2, 1, 256}, with_norm, unturned, 1);
    }
    add_awkward_delta_net(cases);
    add_awkward_recommender(cases);

    cases.positions({}, 4, 16);
    cases.positions({{1, 1}}, 1, 7);
    cases.positions({{2, 2}, {1, 6}, {5, 1}}, 4, 36);
    cases.positions({{18, 16}, {2, 4}}, 3, 8);
    cases.positions({{2, 6}}, 5, 1160);

    for (const bool normalize : {true, false}) {
        cases.router(0, 8, 2, normalize);
        cases.router(1, 1, 1, normalize);
        cases.router(9, 5, 5, normalize);
        cases.router(35, 33, 3, normalize);
        cases.router(11, 128, 8, normalize);
        cases.router(11, 128, 8, normalize, true);
        cases.router(3, 300, 10, normalize, true);
    }
    cases.sort_by_expert(0, 8, 2);
    cases.sort_by_expert(1, 1, 1);
    cases.sort_by_expert(11, 5, 3);
    cases.sort_by_expert(70, 128, 8);
    cases.sort_by_expert(9, 300, 10);
    cases.sort_by_expert(2100, 6, 2);
    cases.sort_by_expert(11, 6, 3, 3);
    cases.sort_by_expert(700, 16, 4, 8);
    cases.balance({}, 8, 2);
    cases.balance({0, 0}, 8, 2);
    cases.balance({1}, 1, 1);
    cases.balance({0, 3, 0, 0, 9, 1, 0}, 33, 3);
    cases.balance({5, 2}, 128, 8);
    cases.balance({3}, 300, 10);
    cases.balance({300, 1}, 5, 4);
    cases.balance(uneven(35, 2), 3, 2);

    cases.linear(0, 16, 24, true);
    cases.linear(1, 1, 1);
    cases.linear(1, 64, 40, true);
    cases.linear(5, 7, 13, true);
    cases.linear(33, 36, 8, false, true);
    cases.linear(9, 24, 10, false, true);
    cases.linear(129, 72, 136, true);
    cases.linear(3, 1031, 65);
    cases.low_rank(5, 3, 13);
    cases.low_rank(33, 16, 72);
    cases.grouped_linear({0, 0, 0}, 16, 8);
    cases.grouped_linear({1}, 1, 1);
    cases.grouped_linear({3, 0, 17, 1, 0}, 13, 7);
    cases.grouped_linear({0, 15, 16, 33}, 36, 20);
    cases.grouped_linear({127, 128, 129, 64}, 32, 16);
    cases.grouped_linear({65, 2}, 136, 72);
    cases.grouped_linear({5, 260}, 24, 136);
    cases.grouped_linear(uneven(128, 1), 8, 8);
    cases.expert_gate_up({0, 0}, 2, 16, 8);
    cases.expert_gate_up({3, 0, 7}, 3, 13, 7);
    cases.expert_gate_up({1, 0, 66}, 2, 72, 8);

    cases.fp8_linear(0, 16, 32, true);
    cases.fp8_linear(1, 1, 1);
    cases.fp8_linear(5, 7, 13, true);
    cases.fp8_linear(33, 48, 16, true);
    cases.fp8_linear(129, 72, 264);
    cases.fp8_linear(2, 3203, 3);  // more tiles than the emulator has blocks
    for (const auto& [rows, width] : shapes) cases.fp8_swiglu(rows, std::min<int64_t>(width, 200));
    cases.fp8_swiglu(131, 72);

    cases.grouped_low_rank({3, 0, 9}, 3, 13);
    cases.grouped_low_rank({33, 1}, 16, 72);
    cases.dequantize(0, 16);
    cases.dequantize(5, 192);
    cases.dequantize(7, 24, 8, 40);
    cases.dequantize(9, 36, 4, 4);
    cases.dequantize(11, 23, 1, 3);

    for (const auto& implementation : attention) {
        cases.treatment = {.layouts = {Layout::padded, Layout::dense}, .attention = implementation};
        if (implementation == AttentionKernels::cudnn)
            cases.treatment.layouts.pop_back();  // each compiles for a second
        add_awkward_attention(cases);
        add_wide_and_windowed_attention(cases);
    }
    add_misaligned_cases(cases, attention);
}

void add_large_cases(Cases& cases, const Implementations& attention) {
    cases.treatment = {};
    add_row_cases(cases, 70001, 24, 1);  // more rows than 16 bits count
    add_row_cases(cases, 2203, 1024, 2);
    add_row_cases(cases, 1100, 1031, 3);
    cases.norm(600, 6152, true, true);
    cases.cross_entropy(35, 151936, true);
    cases.split_cross_entropy(35, {75968, 75968}, 1, true);
    cases.embedding(16384, 151936, 64);
    cases.rope_table(70001, 16, 3);
    cases.rope(1100, {16, 8, 128}, true);
    cases.rope(1100, {16, 16, 72}, false);
    cases.rope(1100, {8, 2, 256}, true, 192, 1);
    cases.conv({4500, 1, 700}, 1024, 4);
    cases.head_norm(4500, 4, 128, true);
    cases.delta_rule({2051, 1, 700}, {2, 4, 128, 128});
    cases.positions({{64, 56}, {30, 14}}, 48, 1152);
    cases.router(16411, 128, 8, true);
    cases.sort_by_expert(16411, 128, 8);
    cases.sort_by_expert(65539, 128, 8, 8);
    cases.balance({9000, 0, 1, 7410}, 128, 8);
    cases.linear(2051, 1152, 4304, true);
    cases.linear(35, 64, 151936);
    cases.low_rank(2051, 16, 2048);
    cases.linear(70001, 32, 64, false, true);
    cases.grouped_linear(uneven(128, 300), 264, 192);
    cases.expert_gate_up(uneven(128, 300), 8, 328, 136);
    cases.fp8_linear(2051, 1152, 4304, true);
    cases.fp8_linear(70001, 24, 40);
    cases.fp8_swiglu(4099, 3080);
    cases.grouped_low_rank(uneven(128, 300), 16, 264);
    cases.dequantize(2051, 512, 64, 1536);
    cases.bags(70001, 3, 100003, 128);
    cases.dot_interaction(2051, 26, 128);
    for (const auto& implementation : attention) {
        cases.treatment.attention = implementation;
        cases.attention({{2051}, {1}, {700}, {1024}}, {4, 2, 128}, true);
        if (implementation != AttentionKernels::cudnn) cases.attention({{1100}, {1}, {700}}, {4, 1, 256}, true);
        cases.attention({{2051}, {700}}, {4, 2, 128}, true, 0, 512);
        cases.attention({{1200}, {64}, {900}}, {4, 4, 72}, false);
        cases.attention(std::vector<Length>(300, {37}), {4, 4, 64}, false);
        for (const bool causal : {true, false}) cases.attention({{1088}, {192}}, {4, 2, 128}, causal, -150);
    }

    constexpr int64_t far = int64_t{1} << 31;
    constexpr int64_t width = 4096;
    cases.treatment = {.rows_before = far};
    cases.zero(1001);
    cases.optimizer(1001);
    cases.treatment = {.rows_before = far / width};
    cases.copy(3, width);
    cases.add(3, width, true);
    cases.add_row_sum(3, width);
    cases.swiglu(3, width / 2);
    cases.gelu(3, width, Gelu::tanh, true);
    cases.norm(3, width, false, false);
    cases.rope(3, {24, 8, 128}, true);
    cases.embedding(20, 9, width);
    cases.add_to_rows(3, 9, width);
    cases.bags(7, 3, 9, width);
    cases.linear(3, 16, width);
    cases.grouped_linear({2, 3}, 16, width);
    cases.treatment = {.rows_before = divide_up(far, 151936)};
    cases.cross_entropy(7, 151936, true);
}

}  // namespace titanite::bench
