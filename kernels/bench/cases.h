// Every operation as a case of any size; the folder cases/ has the functions. `check`, `microbench`, the ladders and
// the quick check of `train` differ only in the sizes that they ask for.
#pragma once

#include <functional>

#include "kernels/activation.h"
#include "kernels/bench/case.h"

namespace titanite::bench {

struct Length {
    int64_t queries;
    int64_t keys = queries;
};

// Sequences of `longest` tokens, and one of what is left over.
inline std::vector<Length> cut(int64_t tokens, int64_t longest) {
    std::vector<Length> lengths;
    for (int64_t first = 0; first < tokens; first += longest) lengths.push_back({std::min(longest, tokens - first)});
    return lengths;
}

struct Heads {
    int64_t query;
    int64_t key;
    int64_t size;
};

struct DeltaHeads {
    int64_t key;
    int64_t value;
    int64_t key_size;
    int64_t value_size;
};

inline std::vector<int64_t> cut_lengths(int64_t tokens, int64_t longest) {
    std::vector<int64_t> lengths;
    for (const Length& length : cut(tokens, longest)) lengths.push_back(length.queries);
    return lengths;
}

// Each function adds an operation's cases for one size, forward and backward.
class Cases {
public:
    Treatment treatment;  // of the cases added from now on
    std::vector<Case> list;

    // elementwise_cases.cpp
    void zero(int64_t count);
    void copy(int64_t rows, int64_t width, bool from_fp32 = false, bool to_fp32 = false);
    void add(int64_t rows, int64_t width, bool in_place);
    void sum_parts(int64_t parts, int64_t rows, int64_t width);
    void add_row_sum(int64_t rows, int64_t width);
    void swiglu(int64_t rows, int64_t width, double deviation = 3);
    void gelu(int64_t rows, int64_t width, Gelu form, bool in_place, double deviation = 3);

    // optimizer_cases.cpp
    void optimizer(int64_t count);
    void newton_schulz(int64_t count, int64_t rows, int64_t columns, double deviation = 1);  // but for its matmuls

    // norm_cases.cpp
    void norm(int64_t rows, int64_t width, bool bias, bool residual, float offset = 0);
    void rope_table(int64_t rows, int64_t head_size, int64_t axes);
    void rope(int64_t rows, Heads heads, bool with_norm, int64_t unturned = 0, float offset = 0);

    // cross_entropy_cases.cpp
    void cross_entropy(int64_t rows, int64_t ids, bool gradient, double mean = 0);
    void split_cross_entropy(int64_t rows, const std::vector<int64_t>& ids, size_t part, bool gradient,
                             double mean = 0);
    void dpo_weights(const std::vector<int64_t>& labels);  // of each side of each pair

    // table_cases.cpp
    void embedding(int64_t rows, int64_t table_rows, int64_t width);
    void add_to_rows(int64_t rows, int64_t table_rows, int64_t width);
    void normalize_pixels(int64_t rows, int64_t width);
    void positions(const std::vector<std::pair<int, int>>& grids, int64_t side, int64_t width);

    // router_cases.cpp
    void router(int64_t rows, int64_t experts, int64_t k, bool normalize, bool ties = false);
    void sort_by_expert(int64_t rows, int64_t experts, int64_t k, int64_t ranks = 1);  // that share the experts
    void dispatch(int64_t rows, int64_t k, int64_t width, int64_t ranks = 1);
    void expert_swiglu(int64_t rows, int64_t k, int64_t width, int64_t ranks = 1);
    void expert_gate_up(const std::vector<int64_t>& rows, int64_t k, int64_t in, int64_t inner);
    void balance(const std::vector<int64_t>& lengths, int64_t experts, int64_t k);

    // matmul_cases.cpp. A layer has all three matmuls.
    void linear(int64_t rows, int64_t in, int64_t out, bool bias = false, bool fp32_result = false);
    void low_rank(int64_t rows, int64_t rank, int64_t width);
    void grouped_linear(const std::vector<int64_t>& rows, int64_t in, int64_t out);
    void grouped_low_rank(const std::vector<int64_t>& rows, int64_t rank, int64_t width);

    // nf4_cases.cpp. So many weights are skipped before each row.
    void dequantize(int64_t rows, int64_t width, int64_t run = 64, int64_t skipped = 0);

    // fp8_cases.cpp
    void fp8_linear(int64_t rows, int64_t in, int64_t out, bool bias = false);
    void fp8_swiglu(int64_t rows, int64_t width);

    // attention_cases.cpp
    void attention(const std::vector<Length>& lengths, Heads heads, bool causal, double mean_score = 0,
                   int64_t window = 0);

    // delta_net_cases.cpp
    void gate(int64_t rows, int64_t width, bool shared);
    void conv(const std::vector<int64_t>& lengths, int64_t width, int64_t taps);
    void head_norm(int64_t rows, int64_t heads, int64_t size, bool gated);
    void delta_gates(int64_t rows, int64_t heads, double deviation = 2);
    void delta_rule(const std::vector<int64_t>& lengths, DeltaHeads heads, bool carried = false);

    // recommender_cases.cpp. So many bags, each of `mean` look-ups on average.
    void bags(int64_t count, int64_t mean, int64_t table_rows, int64_t width);
    void dot_interaction(int64_t rows, int64_t tables, int64_t width);
    void cross(int64_t rows, int64_t width);
    void relu(int64_t rows, int64_t width);
    void binary_cross_entropy(int64_t rows, bool gradient, double deviation = 3);

private:
    void declare(std::string kernel, std::string sizes, std::function<Call(Operands&)> make) {
        list.push_back({std::move(kernel), std::move(sizes), std::move(make), treatment});
    }
};

// The attention kernels to try, each in its turn. An empty one is whatever the device would choose.
using Implementations = std::vector<std::optional<AttentionKernels>>;

}  // namespace titanite::bench
