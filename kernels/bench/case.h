// A case: how to make an operation's tensors at one size, and how far its results may be from the reference.
#pragma once

#include <any>
#include <functional>

#include "kernels/bench/operands.h"
#include "kernels/cuda/gpu.h"

namespace titanite::bench {

// Counted in roundings of a typical result, and on top of the output's own rounding. docs/kernels.md has the reasons.
struct Tolerance {
    double fp32_roundings = 64;
    double bf16_roundings = 0;  // of values on the way, where the output is bf16
    double least_typical = 1;   // terms of this size can cancel, and leave only their fp32 roundings
    bool exact = false;
    double fp32_slack = 0;        // a plain number, on top of that for an fp32 output
    int fp8_steps = 0;            // how far a byte of FP8 may be off; nothing else applies to those
    bool fp32_from_bf16 = false;  // bf16_roundings reach the fp32 outputs too
};

// An operation with its tensors, whatever its type.
class Call {
public:
    template <class Op>
    Call(const Op& op, const Tolerance& allowed = {}) : tolerance(allowed) {
        const auto kept = std::make_shared<Op>(op);  // `info` points into it
        op_ = kept;
        info = kept->describe();
        run = [kept](Device& device) { device.run(*kept); };
    }

    template <class Op>
    const Op& op() const {
        return *std::any_cast<std::shared_ptr<Op>>(op_);
    }

    OpInfo info{};
    std::function<void(Device&)> run;
    Tolerance tolerance;

private:
    std::any op_;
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

    std::string name() const { return kernel + library(); }
    std::string library() const {
        if (!treatment.attention) return "";
        return treatment.attention == AttentionKernels::native ? " (native)" : " (cudnn)";
    }
    bool is_fp8() const { return kernel.starts_with("fp8"); }
    bool takes(DType dtype) const {
        return dtype == DType::bf16 || (treatment.attention != AttentionKernels::cudnn && !is_fp8());
    }
};

}  // namespace titanite::bench
