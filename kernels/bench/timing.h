// How long a case takes on a device, and the most that the device can do.
#pragma once

#include "kernels/bench/cases.h"

namespace titanite::bench {

struct Timing {
    double seconds = 0;  // for one run
    int64_t bytes = 0;
    int64_t flops = 0;
    bool is_product = false;

    // FLOP/s for a product, and otherwise bytes a second.
    double rate() const { return static_cast<double>(is_product ? flops : bytes) / seconds; }
};

// The case must fit in the arena.
Timing time_case(Device& device, const Case& chosen, DType dtype);

// The rates of a large copy and of a large product.
double measure_bandwidth(Device& device);
double measure_flops(Device& device, DType dtype);

}  // namespace titanite::bench
