// What each GPU's tensor cores can do in bf16 with fp32 sums, without sparsity. MFU is a share of this.
#pragma once

#include <string_view>
#include <utility>

namespace titanite::cuda {

// In FLOP/s; 0 for a GPU that is not listed, or a part of one.
inline double bf16_peak_of(std::string_view name) {
    // The first match counts. The SXM form of the H100 calls itself "NVIDIA H100 80GB HBM3".
    constexpr std::pair<std::string_view, double> teraflops[]{
        {"MIG", 0},         {"Laptop", 0},      {" A100-", 312}, {" A100 ", 312},   {" H100 PCIe", 756},
        {" H100 NVL", 835}, {" H200 NVL", 835}, {" H100 ", 989}, {" H200", 989},    {" GH200", 989},
        {" B200", 2250},    {" GB200", 2500},   {" L40S", 362},  {"RTX 4090 D", 0}, {"RTX 4090", 165},
        {"RTX 5090 D", 0},  {"RTX 5090", 209.5}};
    for (const auto& [part, peak] : teraflops) {
        if (name.find(part) != std::string_view::npos) return peak * 1e12;
    }
    return 0;
}

}  // namespace titanite::cuda
