#include "model/layers/lora.h"

#include <cmath>

namespace titanite {
namespace {

Tensor columns(const Tensor& x, Extent part) { return x.slice_columns(part.first, part.count); }

}  // namespace

// As in PEFT, a starts as any new linear layer does, and b as zeros, so the first step computes with the model as it
// is.
Lora::Lora(const Scope& scope, const Param& weight, SplitBy split) {
    const Tuning& tuning = scope.tuning();
    if (tuning.adapted.empty()) return;
    const auto holder = [&](SplitBy way) { return split == way ? scope.split() : scope; };
    std::vector<TensorSlice> a;
    int64_t output = 0;
    Extent inner;
    for (auto slice = weight.slices.begin(); slice != weight.slices.end();) {
        const TensorSlice& first = *slice;
        const std::string module = module_of(first.name);
        const int64_t rank = tuning.lora_of(module).rank;
        std::vector<TensorSlice> b;
        Extent outputs{output, 0};
        for (; slice != weight.slices.end() && slice->name == first.name; ++slice) {
            b.push_back(TensorSlice(lora_b(module), {first.shape[0], rank}).only_rows(slice->rows));
            outputs.count += slice->rows.count;
        }
        output = outputs.end();
        if (!tuning.adapted.contains(module)) continue;
        inner = {inner.end(), rank};
        modules_.push_back({holder(SplitBy::outputs).zeros(b), outputs, inner, tuning.adapter_scale(module)});
        a.push_back(TensorSlice(lora_a(module), {rank, first.shape[1]}).only_columns(first.columns));
    }
    if (a.empty()) return;
    a_ = &holder(SplitBy::inputs).uniform(a, 1 / std::sqrt(static_cast<float>(a[0].shape[1])));
}

LoraTerms Lora::forward(const Pass& pass, const Tensor& x) const {
    if (a_ == nullptr) return {};
    LoraTerms terms{pass.empty(x.rows(), a_->rows)};
    pass.run(Matmul{.out = terms.thin, .a = x, .b = a_->weight(), .form = MatmulForm::a_bt});
    if (pass.kept != nullptr) (*pass.kept)[a_] = terms.thin;
    for (const auto& [b, outputs, inner, scale] : modules_) terms.list.push_back({b.weight(), outputs, inner, scale});
    return terms;
}

LoraTerms Lora::backward(const Pass& pass, const Tensor& dy) const {
    if (a_ == nullptr) return {};
    Tensor du = pass.empty(dy.rows(), a_->rows);
    for (const auto& [b, outputs, inner, scale] : modules_) {
        pass.run(Matmul{.out = columns(du, inner),
                        .a = columns(dy, outputs),
                        .b = b.weight(),
                        .form = MatmulForm::a_b,
                        .scale = scale});
    }
    return {du, {{a_->weight(), {0, a_->columns}, {0, a_->rows}, 1}}};
}

// These are too small to fill a pipeline's bubbles, so they are never put off.
void Lora::add_gradients(const Pass& pass, const Tensor& x, const Tensor& dy, const Tensor& du) const {
    if (a_ == nullptr) return;
    const auto add_gradient = [&](const Param& matrix, const Tensor& doutput, const Tensor& input, float scale) {
        pass.run(Matmul{
            .out = matrix.gradient(), .a = doutput, .b = input, .form = MatmulForm::at_b, .scale = scale, .add = true});
    };
    const Tensor u = std::exchange(pass.kept->at(a_), {});
    for (const auto& [b, outputs, inner, scale] : modules_)
        add_gradient(b, columns(dy, outputs), columns(u, inner), scale);
    add_gradient(*a_, du, x, 1);
}

}  // namespace titanite
