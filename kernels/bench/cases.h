// Each operation as a case: how to make its inputs at any size, and how far its results may be from the reference.
// `check`, `microbench` and the quick check of `train` differ only in the sizes that they ask for.
#pragma once

#include "kernels/activation.h"
#include "kernels/bench/operands.h"
#include "kernels/cuda/gpu.h"

namespace titanite::bench {

// Counted in roundings of a typical result, and on top of the output's own rounding. docs/kernels.md has the reasons.
struct Tolerance {
    double fp32_roundings = 64;
    double bf16_roundings = 0;  // of values on the way, where the output is bf16
    double least_typical = 1;   // terms of this size can cancel, and leave only their fp32 roundings
    bool exact = false;
};

// An operation with its tensors, whatever its type.
struct Call {
    template <class Op>
    Call(const Op& op, const Tolerance& allowed = {}) : tolerance(allowed) {
        const auto kept = std::make_shared<Op>(op);  // `info` points into it
        info = kept->describe();
        run = [kept](Device& device) { device.run(*kept); };
    }

    // For an operation that picks rows by index, and so moves only some of a table.
    Call touching(const Tensor& table, int64_t rows) &&;
    int64_t bytes() const;  // read and written

    OpInfo info{};
    std::function<void(Device&)> run;
    Tolerance tolerance;
    int64_t untouched_bytes = 0;
};

struct Treatment {
    std::string part;  // of the model that the sizes come from
    std::vector<Layout::Kind> layouts{Layout::dense};
    int64_t rows_before = 0;                    // see Setup
    std::optional<AttentionKernels> attention;  // instead of the GPU's setting
};

struct Case {
    std::string kernel;  // as describe() names it
    std::string sizes;
    std::function<Call(Operands&)> make;
    Treatment treatment;

    std::string name() const;  // the kernel's, and which attention it is
    bool takes(DType dtype) const { return dtype == DType::bf16 || treatment.attention != AttentionKernels::cudnn; }
};

struct Length {
    int64_t queries;
    int64_t keys = queries;
};

struct Heads {
    int64_t query;
    int64_t key;
    int64_t size;
};

// Each function adds an operation's cases for one size, forward and backward.
class Cases {
public:
    Treatment treatment;  // of the cases added from now on
    std::vector<Case> list;

    // elementwise.h and adamw.h
    void zero(int64_t count);
    void copy(int64_t rows, int64_t width, bool from_fp32 = false, bool to_fp32 = false);
    void add(int64_t rows, int64_t width, bool in_place);
    void sum_parts(int64_t parts, int64_t rows, int64_t width);
    void add_row_sum(int64_t rows, int64_t width);
    void optimizer(int64_t count);

    // activation.h, norm.h, rope.h and cross_entropy.h
    void swiglu(int64_t rows, int64_t width, double deviation = 3);
    void gelu(int64_t rows, int64_t width, Gelu form, bool in_place, double deviation = 3);
    void norm(int64_t rows, int64_t width, bool bias, bool residual);
    void rope_table(int64_t rows, int64_t head_size, int64_t axes);
    void rope(int64_t rows, Heads heads, bool with_norm);
    void cross_entropy(int64_t rows, int64_t words, bool gradient, double mean = 0);
    void split_cross_entropy(int64_t rows, const std::vector<int64_t>& words, size_t part, bool gradient,
                             double mean = 0);

    // rows.h and patches.h
    void embedding(int64_t rows, int64_t table_rows, int64_t width);
    void add_to_rows(int64_t rows, int64_t table_rows, int64_t width);
    void normalize_pixels(int64_t rows, int64_t width);
    void positions(const std::vector<std::pair<int, int>>& grids, int64_t side, int64_t width);

    // router.h and balance.h
    void router(int64_t rows, int64_t experts, int64_t k, bool normalize, bool ties = false);
    void sort_by_expert(int64_t rows, int64_t experts, int64_t k);
    void combine(int64_t rows, int64_t k, int64_t width);
    void balance(const std::vector<int64_t>& lengths, int64_t experts, int64_t k);

    // matmul.h and attention.h. A layer has all three products.
    void linear(int64_t rows, int64_t in, int64_t out, bool bias = false, bool fp32_result = false);
    void low_rank(int64_t rows, int64_t rank, int64_t width);
    void grouped_linear(const std::vector<int64_t>& rows, int64_t in, int64_t out);
    void attention(const std::vector<Length>& lengths, Heads heads, bool causal, double mean_score = 0);

private:
    void declare(std::string kernel, std::string sizes, std::function<Call(Operands&)> make);
};

// The attention kernels to try, each in its turn. An empty one is whatever the device would choose.
using Implementations = std::vector<std::optional<AttentionKernels>>;

// Sizes at which kernels go wrong, small enough for the emulator.
void add_awkward_cases(Cases& cases, const Implementations& attention);
// Sizes that fill a real GPU, and offsets beyond 2^31.
void add_large_cases(Cases& cases, const Implementations& attention);

}  // namespace titanite::bench
