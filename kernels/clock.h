// Notes the time at which a device reaches points in its work. A GPU gets there long after the host has gone on.
#pragma once

#include <memory>
#include <vector>

#include "core/stopwatch.h"

struct CUstream_st;

namespace titanite {

class Gpu;

class Clock {
public:
    virtual ~Clock() = default;

    // Returns the mark's number. Without a stream, it is among the kernels.
    virtual int mark(CUstream_st* stream) = 0;

    // The marks' times, in seconds since the clock was made. It waits until all have been reached.
    virtual std::vector<double> read() = 0;
};

class HostClock final : public Clock {
public:
    int mark(CUstream_st* /*stream*/) override {
        marks_.push_back(stopwatch_.seconds());
        return static_cast<int>(marks_.size()) - 1;
    }
    std::vector<double> read() override { return marks_; }

private:
    Stopwatch stopwatch_;
    std::vector<double> marks_;
};

std::unique_ptr<Clock> gpu_clock(Gpu& gpu);  // in cuda/gpu.cpp

}  // namespace titanite
