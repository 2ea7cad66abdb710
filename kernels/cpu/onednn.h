// A matmul on one thread by oneDNN, which chooses its instructions as it runs. No other kernel knows
// that library.
#pragma once

#include "kernels/cpu/gemm.h"

namespace titanite::cpu {

// What it can use on this processor.
struct OnednnAbilities {
    bool avx512;
    bool bf16;
    bool amx;  // Intel's matrix unit, for bf16
};
const OnednnAbilities& onednn_abilities();

// As gemm(), but without a scale or a bias. The second needs the ability `bf16`.
void onednn_gemm(GemmOutput<float> c, Operand<float> a, Operand<float> b, int64_t m, int64_t n, int64_t k);
void onednn_gemm(GemmOutput<float> c, Operand<Bf16> a, Operand<Bf16> b, int64_t m, int64_t n, int64_t k);

}  // namespace titanite::cpu
