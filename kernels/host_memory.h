// Tensors in the host's pinned memory, for what a GPU has no room for, and the copies that carry them over PCIe.
//
// No kernel may touch such a tensor. A copy runs beside the kernels, as a collective does: it comes after all that the
// device was given before it, and what the device is given after wait() comes after the copy.
#pragma once

#include "kernels/device.h"

namespace titanite {

// Watchers see its start as one operation, and the wait for it as another.
struct HostCopy {
    Tensor on_device;
    Tensor on_host;
    bool to_host = false;
    int64_t number = 0;
    bool is_wait = false;

    OpInfo describe() const;
    static const HostCopy* in(const OpInfo& info);  // null for any other operation
};

// A GPU's pinned memory, and its streams for copying.
class Bus {
public:
    virtual ~Bus() = default;
    virtual std::byte* memory() const = 0;
    virtual void start(const HostCopy& copy) = 0;
    virtual void wait(const HostCopy& copy) = 0;
};

std::unique_ptr<Bus> open_bus(Gpu& gpu, int64_t bytes);  // in cuda/bus.cpp

class HostMemory;

// A copy that has been started. It holds its tensors, so the arena cannot reuse them while they are in flight.
class Copying {
public:
    void wait();  // only the first call does anything

private:
    friend HostMemory;

    HostMemory* host_ = nullptr;
    HostCopy copy_;
};

class HostMemory {
public:
    // The null device has as much as it likes, and a GPU none until reserve().
    explicit HostMemory(Device& device);

    // Pinning waits for the whole GPU, so it is done once, while no collective is under way.
    void reserve(int64_t bytes);

    const Arena& arena() const { return *arena_; }
    bool holds(const Tensor& tensor) const { return tensor && &tensor.allocation().arena == arena_.get(); }
    Tensor zeros(DType dtype, int64_t rows, int64_t columns = 1);

    // One tensor is the host's and one the device's, and both are contiguous.
    [[nodiscard]] Copying start_copy(const Tensor& to, const Tensor& from);

private:
    friend Copying;

    void issue(const HostCopy& copy);

    Device& device_;
    std::unique_ptr<Bus> bus_;
    std::unique_ptr<Arena> arena_;
    int64_t copies_ = 0;
};

}  // namespace titanite
