// Keeping a model's state in the host's memory, as ZeRO-Offload does. The same kernels then run on copies, in the same
// order, so no bit of the result changes. For tensors that are on the device, all of this does nothing.
#pragma once

#include <deque>
#include <functional>

#include "kernels/host_memory.h"

namespace titanite {

// A tensor that may be stored on the host, and is then swapped in for a block's work.
class Offloadable {
public:
    Offloadable() = default;
    Offloadable(Device& device, bool on_host, DType dtype, int64_t rows, int64_t columns = 1);  // of zeros
    explicit Offloadable(Tensor on_device) : stored_(std::move(on_device)) {}

    const Tensor& stored() const { return stored_; }
    bool is_offloaded() const { return device_ != nullptr; }

    void start_load();      // ahead of load(), to hide the copy
    Tensor load();          // on the device, with its values
    Tensor to_overwrite();  // on the device, with or without them

    // Either gives up the copy on the device.
    void drop();
    void start_store();
    void finish_store() { leaving_.wait(); }

private:
    Device* device_ = nullptr;
    Tensor stored_;
    Tensor swapped_in_;
    Copying arriving_;
    Copying leaving_;
};

// Swaps flat tensors in and out of the device a window at a time, for work in which no element depends on another:
//
//     to the device   | 1 | 2 | 3 | 4 |
//     kernels             1   2   3   4
//     to the host          | 1 | 2 | 3 | 4 |
class Swapper {
public:
    struct Operand {
        Tensor tensor;  // may be absent
        bool is_read;
        bool is_written;  // all of it, unless it is also read
    };
    // Is given some elements, and those of each operand on the device.
    using Work = std::function<void(Extent window, const std::vector<Tensor>& operands)>;

    Swapper(Device& device, int64_t window) : device_(device), window_(window) {}

    // The operands have one length. The work may be put off until a later call, or until finish().
    void run(const std::vector<Operand>& operands, const Work& work);
    void finish() { advance(0); }

private:
    struct Load {
        Extent window;
        Work work;
        Label label;
        std::vector<Operand> stored;
        std::vector<Tensor> on_device;
        std::vector<Copying> copies;
    };

    void advance(size_t in_flight);

    Device& device_;
    int64_t window_;
    std::deque<Load> arriving_;
    std::deque<Load> leaving_;
};

}  // namespace titanite
