// How long a case takes on a device, and the most that the device can do.
#pragma once

#include "kernels/bench/compare.h"

namespace titanite::bench {

struct Timing {
    double seconds = 0;  // for one run
    int64_t bytes = 0;
    int64_t flops = 0;
    bool is_matmul = false;

    // FLOP/s for a matmul, and otherwise bytes a second.
    double rate() const { return static_cast<double>(is_matmul ? flops : bytes) / seconds; }
};

struct Measurement {
    Verdict verdict;
    std::optional<Timing> timing;  // only if the kernel is right

    bool failed() const { return !verdict.problem.empty(); }
    const char* status() const { return failed() ? "failed" : timing ? "ok" : "skipped"; }
};

// Compares each of `checked` with its reference, and if all are right, times `timed`.
Measurement measure(Device& device, const std::vector<Case>& checked, const Case& timed, DType dtype);

// The rates of a large copy and of a large matmul.
double measure_bandwidth(Device& device);
double measure_flops(Device& device, DType dtype);

}  // namespace titanite::bench
