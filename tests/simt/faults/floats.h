// Floats in device memory, for the faults of the libraries.
#pragma once

#include <fmt/ranges.h>

#include <cstring>
#include <stdexcept>
#include <vector>

#include "kernels/cuda/runtime.h"

namespace titanite::simt {

class Floats {
public:
    // The values arrive when the stream gets to them.
    Floats(const std::vector<float>& values, cudaStream_t stream)
        : bytes_(values.size() * sizeof(float)), device_(cuda::allocate(bytes_)), host_(cuda::allocate_pinned(bytes_)) {
        std::memcpy(host_.get(), values.data(), bytes_);
        cuda::check(cudaMemcpyAsync(data(), host_.get(), bytes_, cudaMemcpyHostToDevice, stream), "uploading");
    }

    float* data() const { return reinterpret_cast<float*>(device_.get()); }

    std::vector<float> read(cudaStream_t stream) const {
        cuda::check(cudaMemcpyAsync(host_.get(), data(), bytes_, cudaMemcpyDeviceToHost, stream), "downloading");
        cuda::check(cudaStreamSynchronize(stream), "downloading");
        const auto* values = reinterpret_cast<const float*>(host_.get());
        const size_t count = bytes_ / sizeof(float);
        return {values, values + count};
    }

    void expect(const std::vector<float>& wanted, cudaStream_t stream) const {
        const std::vector<float> found = read(stream);
        if (found != wanted) throw std::runtime_error(fmt::format("wrong answer: {} instead of {}", found, wanted));
    }

private:
    size_t bytes_;
    cuda::DeviceMemory device_;
    cuda::PinnedMemory host_;
};

}  // namespace titanite::simt
