// A linear layer for each expert, on rows that are sorted by expert. With LoRA each has an adapter of its own, and
// lora.h's formulas hold for each; all the experts' go through the grouped kernel at once.
#pragma once

#include "kernels/matmul.h"
#include "model/layers/scope.h"

namespace titanite {

// Which of the sorted rows are whose: see GroupedMatmul.
struct ExpertRows {
    Tensor offsets;
    int64_t spare;
};

class ExpertLinear {
public:
    // Declares this rank's experts' matrices, and any adapters that the run gives them. There are `count` in all.
    ExpertLinear(const Scope& scope, std::vector<TensorSlice> slices, int64_t count);

    int64_t inputs() const { return weight_.columns; }
    int64_t outputs() const { return weight_.rows / experts_; }
    bool learns() const { return weight_.learns() || (a_ != nullptr && a_->learns()); }

    // Without adapters or NF4, a fused kernel can do the forward from the weights alone.
    bool is_plain() const { return a_ == nullptr && !weight_.is_quantized(); }
    Tensor weight() const { return weight_.weight(); }

    // y = x wᵀ for MatmulForm::a_bt, and dx = dy w for MatmulForm::a_b.
    Tensor multiply(const Pass& pass, const ExpertRows& rows, const Tensor& x, MatmulForm form) const;
    void add_gradients(const Pass& pass, const ExpertRows& rows, const Tensor& x, const Tensor& dy) const;

private:
    void multiply_quantized(const Pass& pass, const GroupedMatmul& op) const;
    Tensor project(const Pass& pass, const ExpertRows& rows, const Tensor& x, MatmulForm form) const;

    const Param& weight_;       // (E out, in)
    const Param* a_ = nullptr;  // (E r, in)
    const Param* b_ = nullptr;  // (E out, r)
    int64_t experts_;
    float scale_ = 0;
};

}  // namespace titanite
