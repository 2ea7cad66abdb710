// How `microbench` and its ladders print a kernel's time and rate, or why it has none.
#pragma once

#include "core/json.h"
#include "kernels/bench/timing.h"

namespace titanite {

inline std::string name_of(const Device& device) {
    return device.gpu() != nullptr ? device.gpu()->facts().name : "cpu";
}

inline Json fields_of(const bench::Measurement& result) {
    const auto& [verdict, timing] = result;
    if (!timing) return {{"status", result.status()}, {"problem", verdict.problem + verdict.skipped}};
    return {{"status", result.status()},
            {"worst", verdict.worst},
            {"seconds", timing->seconds},
            {"bytes", timing->bytes},
            {"flops", timing->flops},
            {timing->is_matmul ? "tflop_per_s" : "gb_per_s", timing->rate() / (timing->is_matmul ? 1e12 : 1e9)}};
}

inline std::string columns_of(const bench::Measurement& result) {
    const auto& [verdict, timing] = result;
    if (!timing) return fmt::format("{}: {}{}", result.status(), verdict.problem, verdict.skipped);
    return fmt::format("{:>8.3f} ms{:>11.4g} {:<7}", timing->seconds * 1e3,
                       timing->rate() / (timing->is_matmul ? 1e12 : 1e9), timing->is_matmul ? "TFLOP/s" : "GB/s");
}

}  // namespace titanite
