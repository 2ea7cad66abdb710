// Running a case on a device and comparing the result with the reference: the CPU's kernel in fp32, on dense tensors
// that hold the same numbers.
#pragma once

#include "kernels/bench/case.h"

namespace titanite::bench {

struct Verdict {
    double worst = 0;     // the largest error, as a share of its tolerance
    std::string problem;  // the first one; empty if the kernel is right
    std::string skipped;  // why the case was not run; empty if it was

    void add(const Verdict& other);
};

// While this lives, the device uses the attention kernels that the case asks for.
class Switched {
public:
    Switched(Device& device, const Case& chosen);
    Switched(const Switched&) = delete;
    ~Switched();

    bool was_automatic() const { return before_.attention == AttentionKernels::automatic; }

private:
    Gpu* gpu_;
    GpuSettings before_;
};

// Why the case does not fit in the device's arena; empty if it does.
std::string lack_of_memory(const Device& device, const Case& chosen, DType dtype);

class Comparer {
public:
    explicit Comparer(Device& device);

    // In each of the case's layouts. With `twice`, a second run in the first must give the same bits. An error that the
    // kernel throws is a problem like any other.
    Verdict compare(const Case& chosen, DType dtype, bool twice);

private:
    Device& device_;
    std::unique_ptr<Device> cpu_;
};

}  // namespace titanite::bench
