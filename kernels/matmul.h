// Matmuls.
//
// A linear layer with weight w: (out, in) needs three, which differ only in what is transposed:
//     y = x wᵀ        dx = dy w        dw = dyᵀ x
// Since y[t, o] = the sum over i of x[t, i] w[o, i], x[t, i] reaches each y[t, o] with slope w[o, i], which gives dx,
// and w[o, i] reaches each y[t, o] with slope x[t, i], which gives dw.
#pragma once

#include "kernels/op.h"

namespace titanite {

enum class MatmulForm {
    a_bt,  // out = a bᵀ    a: (M, K), b: (N, K)
    a_b,   // out = a b     a: (M, K), b: (K, N)
    at_b,  // out = aᵀ b    a: (K, M), b: (K, N); out is fp32
};

struct Matmul {
    Tensor out;  // (M, N), in the type of a and b or in fp32
    Tensor a;
    Tensor b;
    MatmulForm form;
    Tensor bias;       // optional (N), added to each row; only where all have one type
    float scale = 1;   // scales the result
    bool add = false;  // out += instead

    int64_t depth() const { return form == MatmulForm::at_b ? a.rows() : a.columns(); }

    OpInfo describe() const {
        const bool is_gradient = form == MatmulForm::at_b;
        EXPECT(a.dtype() == b.dtype() && (out.dtype() == DType::fp32 || (out.dtype() == a.dtype() && !is_gradient)));
        EXPECT(out.rows() == (is_gradient ? a.columns() : a.rows()));
        EXPECT(form == MatmulForm::a_bt ? b.has_shape(out.columns(), depth()) : b.has_shape(depth(), out.columns()));
        EXPECT(!bias ||
               (bias.size() == out.columns() && bias.dtype() == out.dtype() && bias.dtype() == a.dtype() && !add));
        return {"matmul", add ? reads(a, b, out) : reads(a, b, bias), writes(out), 2 * out.size() * depth(), true};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The same three matmuls for E experts at once. Activations are sorted by expert, which owns their rows
// offsets[e] to offsets[e + 1]. Rows beyond the last offset are not used. The weights (b, or for at_b out) are E
// matrices stacked.
struct GroupedMatmul {
    Tensor out;  // in the type of a and b, but for at_b fp32
    Tensor a;
    Tensor b;
    MatmulForm form;
    Tensor offsets;          // (E + 1) int32
    bool add = false;        // out += instead
    int64_t spare_rows = 0;  // how many lie beyond the last offset, as far as the host can tell; only for counting
    float scale = 1;         // scales the result; not for at_b

    // LoRA's forms, which have a kernel of their own on a GPU.
    bool is_low_rank() const { return form != MatmulForm::at_b && (add || scale != 1); }

    int64_t experts() const { return offsets.size() - 1; }

    // Expert e's share, given its rows.
    Matmul part(int64_t e, int64_t first, int64_t count) const {
        const auto own_rows = [&](const Tensor& x) { return x.slice_rows(first, count); };
        const auto own_matrix = [&](const Tensor& w) {
            return w.slice_rows(e * (w.rows() / experts()), w.rows() / experts());
        };
        if (form == MatmulForm::at_b) return {own_matrix(out), own_rows(a), own_rows(b), form, {}, 1, add};
        return {own_rows(out), own_rows(a), own_matrix(b), form, {}, scale, add};
    }

    OpInfo describe() const {
        EXPECT(form == MatmulForm::at_b ? scale == 1 : out.dtype() == a.dtype());
        const int64_t flops = part(0, 0, a.rows() - spare_rows).describe().flops;
        const int64_t row_columns =
            a.columns() + (form == MatmulForm::at_b ? b.columns() : (add ? 2 : 1) * out.columns());
        return OpInfo{"grouped_matmul", add ? reads(a, b, offsets, out) : reads(a, b, offsets), writes(out), flops,
                      true}
            .leaving(spare_rows * row_columns * size_of(a.dtype()));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
