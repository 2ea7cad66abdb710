// y = x wᵀ + b
//
// y[t, o] is b[o] + the sum over i of x[t, i] w[o, i]. An element's gradient is the sum, over the outputs in which it
// occurs, of dy times the other factor:  dx = dy w,  dw = dyᵀ x,  db = the sum of dy's rows.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/matmul.h"
#include "model/layers/fp8/operands.h"
#include "model/layers/lora.h"

namespace titanite {

// What the input's gradient leaves for the weights' gradients.
struct Leftovers {
    Tensor du;       // if there are adapters
    Fp8Matrix dy_t;  // under --fp8
};

class Linear {
public:
    explicit Linear(const Param& weight, const Param* bias = nullptr) : weight_(weight), bias_(bias) {}

    // Declares the matrix, of which this rank has these slices, and any adapters that the run gives it.
    Linear(const Scope& scope, std::vector<TensorSlice> slices, SplitBy split, const Param* bias = nullptr)
        : weight_((split == SplitBy::nothing ? scope : scope.split()).random(std::move(slices))),
          bias_(bias),
          lora_(scope, weight_, split),
          fp8_(scope.tuning().fp8 && part_of(weight_.slices[0].name) == ModelPart::decoder) {}

    // Under tensor parallelism, this rank's share of the outputs.
    static Linear some_outputs(const Scope& scope, int64_t out, int64_t in, bool with_bias) {
        const Extent mine = share_of(out, scope.tp());
        const Param* bias = with_bias ? &scope.split().zeros({scope.bias(out).only_rows(mine)}) : nullptr;
        return {scope, {scope.weight({out, in}).only_rows(mine)}, SplitBy::outputs, bias};
    }

    // For a gate, whose few outputs would gain nothing from FP8, and steer all that follows.
    Linear without_fp8() && {
        fp8_ = false;
        return std::move(*this);
    }

    int64_t outputs() const { return weight_.rows; }

    Tensor forward(const Pass& pass, const Tensor& x) const {
        return forward_into(pass, pass.empty(x.rows(), outputs()), x);
    }

    Tensor forward_into(const Pass& pass, Tensor y, const Tensor& x) const { return forward_into(pass, y, x, bias_); }

    // With a bias whose gradient is the caller's business.
    Tensor forward_into(const Pass& pass, Tensor y, const Tensor& x, const Param* bias) const {
        const LoraTerms adapters = lora_.forward(pass, x);
        if (fp8_) {
            fp8::forward(pass.device, y, fp8::values_of(pass.device, x), weight_.weight(), weight_of(bias));
            add_apart(pass, y, adapters, MatmulForm::a_bt);
        } else {
            run(pass, Matmul{y, x, weight_.weight(), MatmulForm::a_bt, weight_of(bias)}, adapters);
        }
        return y;
    }

    Tensor backward(const Pass& pass, const Tensor& x, const Tensor& dy) const {
        Tensor dx = pass.empty(x.rows(), x.columns());
        add_gradients(pass, x, dy, input_gradient(pass, dx, dy));
        return dx;
    }

    // dx = dy w, or with `add` dx += that. If dx is absent, only the leftovers are made.
    Leftovers input_gradient(const Pass& pass, const Tensor& dx, const Tensor& dy, bool add = false) const {
        const LoraTerms adapters = lora_.backward(pass, dy);
        if (!fp8_) {
            if (dx)
                run(pass, {.out = dx, .a = dy, .b = weight_.weight(), .form = MatmulForm::a_b, .add = add}, adapters);
            return {adapters.thin};
        }
        const Tensor out = dx ? dx : pass.empty(dy.rows(), weight_.columns);
        const Fp8Matrix dy_t = fp8::input_gradient(pass.device, out, fp8::gradient_for(weight_, pass.device, dy),
                                                   weight_.weight(), add && dx);
        add_apart(pass, out, adapters, MatmulForm::a_b);
        return {adapters.thin, dy_t};
    }

    // dw += dyᵀ x, and db += the sum of dy's rows
    void add_gradients(const Pass& pass, const Tensor& x, const Tensor& dy, const Leftovers& left = {}) const {
        lora_.add_gradients(pass, x, dy, left.du);
        if (!weight_.learns()) return;
        if (fp8_) {
            fp8::add_weight_gradient(pass, weight_, fp8::transpose_of(pass.device, x), left.dy_t);
        } else {
            pass.now_or_later([=, &weight = weight_, &device = pass.device] {
                const auto [dw, add] = weight.gradient_to_write();
                device.run(Matmul{.out = dw, .a = dy, .b = x, .form = MatmulForm::at_b, .add = add});
            });
        }
        if (bias_ != nullptr) pass.run(AddRowSum{bias_->gradient(), dy});
    }

private:
    static void run(const Pass& pass, const Matmul& matmul, const LoraTerms& adapters) {
        adapters.list.empty() ? pass.run(matmul) : pass.run(LoraMatmul{matmul, adapters});
    }

    static void add_apart(const Pass& pass, const Tensor& out, const LoraTerms& adapters, MatmulForm form) {
        for (const LoraTerms::Term& term : adapters.list) pass.run(adapters.matmul(term, out, form));
    }

    const Param& weight_;
    const Param* bias_;
    Lora lora_;
    bool fp8_ = false;
};

}  // namespace titanite
