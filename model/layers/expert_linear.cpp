#include "model/layers/expert_linear.h"

#include <cmath>

namespace titanite {

ExpertLinear::ExpertLinear(const Scope& scope, std::vector<TensorSlice> slices, int64_t count)
    : weight_(scope.split(scope.mesh().ep()).random(std::move(slices))), experts_(count / scope.mesh().ep().size()) {
    const std::string module = stack_of(weight_.slices[0].name);
    if (!scope.tuning().adapted.contains(module)) return;
    const Group& ep = scope.mesh().ep();
    const Extent mine = Extent{ep.index(), 1}.times(experts_);
    const int64_t rank = scope.tuning().lora_of(module).rank;
    a_ = &scope.split(ep).uniform({TensorSlice(lora_a(module), {count, rank, inputs()}).only_rows(mine.times(rank))},
                                  1 / std::sqrt(static_cast<float>(inputs())));
    b_ = &scope.split(ep).zeros(
        {TensorSlice(lora_b(module), {count, outputs(), rank}).only_rows(mine.times(outputs()))});
    scale_ = scope.tuning().adapter_scale(module);
}

Tensor ExpertLinear::multiply(const Pass& pass, const ExpertRows& rows, const Tensor& x, MatmulForm form) const {
    const bool is_forward = form == MatmulForm::a_bt;
    Tensor y = pass.empty(x.rows(), is_forward ? outputs() : inputs());
    if (weight_.is_quantized()) {
        multiply_quantized(pass, {y, x, {}, form, rows.offsets, false, rows.spare});
    } else {
        pass.run(GroupedMatmul{y, x, weight_.weight(), form, rows.offsets, false, rows.spare});
    }
    if (a_ == nullptr) return y;
    const Tensor u = project(pass, rows, x, form);
    pass.run(GroupedMatmul{y, u, (is_forward ? b_ : a_)->weight(), form, rows.offsets, /*add=*/true, rows.spare});
    return y;
}

// Dequantized at once, the experts of one layer of Qwen3-30B-A3B would take 0.75 GiB. So the result is made in up to
// four strips of whole tiles, each from its own rows or columns of every expert's matrix.
void ExpertLinear::multiply_quantized(const Pass& pass, const GroupedMatmul& op) const {
    const int64_t width = op.out.columns();
    const int64_t widest = round_up(divide_up(width, 4), width >= 512 ? 256 : 8);
    for (int64_t first = 0; first < width; first += widest) {
        const int64_t count = std::min(widest, width - first);
        GroupedMatmul strip = op;
        strip.out = op.out.slice_columns(first, count);
        strip.b = op.form == MatmulForm::a_b
                      ? weight_.dequantize(first, weight_.rows, count, inputs())
                      : weight_.dequantize(first * inputs(), experts_, count * inputs(), width * inputs())
                            .reshape(experts_ * count, inputs());
        pass.run(strip);
    }
}

// u = s x aᵀ, or du = s dy b
Tensor ExpertLinear::project(const Pass& pass, const ExpertRows& rows, const Tensor& x, MatmulForm form) const {
    Tensor u = pass.empty(x.rows(), b_->columns);
    const Param& matrices = form == MatmulForm::a_bt ? *a_ : *b_;
    pass.run(GroupedMatmul{u, x, matrices.weight(), form, rows.offsets, false, rows.spare, scale_});
    return u;
}

void ExpertLinear::add_gradients(const Pass& pass, const ExpertRows& rows, const Tensor& x, const Tensor& dy) const {
    const auto add_gradient = [rows, &device = pass.device](const Param& matrices, const Tensor& doutput,
                                                            const Tensor& input) {
        const auto [dw, add] = matrices.gradient_to_write();
        device.run(GroupedMatmul{dw, doutput, input, MatmulForm::at_b, rows.offsets, add, rows.spare});
    };
    if (weight_.learns()) pass.now_or_later([=, this] { add_gradient(weight_, dy, x); });
    if (a_ == nullptr) return;
    add_gradient(*b_, dy, project(pass, rows, x, MatmulForm::a_bt));
    add_gradient(*a_, project(pass, rows, dy, MatmulForm::a_b), x);
}

}  // namespace titanite
