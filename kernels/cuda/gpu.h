// One GPU as a Device: its memory, the stream on which all kernels run, and the libraries' handles.
// This header needs none of CUDA's, so that a CPU-only build can read it.
#pragma once

#include <array>
#include <map>
#include <string>
#include <typeindex>

#include "core/error.h"
#include "kernels/device.h"

struct CUstream_st;

namespace titanite {

enum class AttentionKernels { automatic, cudnn, native };

struct GpuSettings {
    AttentionKernels attention = AttentionKernels::automatic;
    bool deterministic = false;
};

struct GpuFacts {
    std::string name;
    std::array<char, 16> uuid;
    int architecture;  // 90 for sm_90
    int multiprocessors;
    int64_t shared_bytes;  // the most that a block can have
    double bf16_peak;      // in FLOP/s, from the data sheet; 0 if it is not known
};

// There is no GPU at all, as against one that cannot be used.
class NoGpuError : public InputError {
    using InputError::InputError;
};

class Gpu final : public Device {
public:
    // How many this process can see. If none, an InputError says whether the driver or the GPU is missing.
    static int count();

    // It has no memory for tensors until take_memory().
    Gpu(int index, GpuSettings chosen);
    ~Gpu() override;

    const GpuFacts& facts() const { return facts_; }
    GpuSettings settings;

    // Gives the arena back and takes another. No tensor may be alive. Since cudaMalloc waits for the whole GPU, and so
    // can deadlock with a collective, this is the only allocation after the constructor's.
    void take_memory(int64_t bytes);
    int64_t available_memory() const;  // what is free, and the arena

    void synchronize() override;

    // --- For the kernels

    CUstream_st* stream() const;

    // Memory for the length of one operation. Up to 64 MiB of it lies outside the arena; an operation that can need
    // more says so in describe().
    Tensor scratch(DType dtype, int64_t rows, int64_t columns = 1);

    // A library's handle and caches. It is made from this Gpu at its first use.
    template <class Library>
    Library& library() {
        std::shared_ptr<void>& state = libraries_[typeid(Library)];
        if (!state) state = std::make_shared<Library>(*this);
        return *static_cast<Library*>(state.get());
    }

private:
    struct Resources;

    void copy_in(std::byte* to, const std::byte* from, int64_t bytes) override;
    void copy_out(std::span<const Download> list) override;

    GpuFacts facts_;
    std::unique_ptr<Resources> resources_;
    std::map<std::type_index, std::shared_ptr<void>> libraries_;
};

}  // namespace titanite
