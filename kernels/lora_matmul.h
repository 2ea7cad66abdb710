// A frozen matmul together with its adapters' last thin matmuls (see model/layers/lora.h):
//
//     out = a b, and in each term's columns + scale * (its columns of `thin`) (its matrix)
//
// Done one after the other, each thin matmul would read and write its part of `out` once more, for very little
// arithmetic. A CPU adds the terms while the sums are in the cache. A GPU writes the terms first, and the large matmul
// adds them as it stores its sums.
#pragma once

#include <vector>

#include "core/extent.h"
#include "kernels/matmul.h"

namespace titanite {

struct LoraTerms {
    struct Term {
        Tensor matrix;   // as the large matmul's b: transposed in a_bt
        Extent outputs;  // ascending, and apart
        Extent inner;
        float scale;
    };

    // One of them on its own.
    Matmul matmul(const Term& term, const Tensor& out, MatmulForm form, bool add = true) const {
        return {out.slice_columns(term.outputs.first, term.outputs.count),
                thin.slice_columns(term.inner.first, term.inner.count),
                term.matrix,
                form,
                {},
                term.scale,
                add};
    }

    Tensor thin;  // (M, the ranks' sum)
    std::vector<Term> list;
};

struct LoraMatmul {
    static constexpr size_t most_terms = 3;  // q, k and v

    Matmul frozen;  // a_bt or a_b, with a scale of 1
    LoraTerms terms;

    // Whether the terms can go first, as the only thing that the large matmul adds to.
    bool terms_fill_out() const {
        int64_t columns = 0;
        for (const LoraTerms::Term& term : terms.list) columns += term.outputs.count;
        return columns == frozen.out.columns() && !frozen.add && !frozen.bias;
    }

    OpInfo describe() const {
        EXPECT(frozen.form != MatmulForm::at_b && frozen.scale == 1 && terms.list.size() <= most_terms);
        OpInfo info = frozen.describe();
        info.name = "lora_matmul";
        auto* unused = std::ranges::find(info.reads, nullptr);
        *unused++ = &terms.thin;
        for (const LoraTerms::Term& term : terms.list) {
            *unused++ = &term.matrix;
            info.flops += terms.matmul(term, frozen.out, frozen.form).describe().flops;
            info.gpu_launches++;
        }
        return info;
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
