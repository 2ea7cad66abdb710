// Hides the traffic of tensor, context and expert parallelism, by running a micro-batch as two halves that take turns.
// DeepSpeed's Domino does the same, and vLLM calls it dual-batch overlap.
//
// Unlike FSDP's, those collectives carry what the very next kernel needs. So when one half has started a collective it
// yields, and the other half's kernels run meanwhile:
//
//     kernels    first: attention   second: attention   first: MLP         second: MLP
//     traffic                       first's             second's           first's
//
// Each half has a stack of its own, on the one thread, so a layer stays straight-line code. Where the halves yield
// must not depend on the data: then all ranks issue their collectives in one order.
#pragma once

#include <ucontext.h>

#include <exception>
#include <functional>

#include "kernels/device.h"

namespace titanite {

class Interleaving {
public:
    explicit Interleaving(Device& device) : device_(device) {}

    // Calls walk(half) for one half or two. With a head start, the first half passes over its first yield.
    void run(int halves, bool head_start, const std::function<void(int half)>& walk);

    // Lets the other half go on, if there is one, until that yields or ends.
    void yield();
    // The same, unless this half has yielded since its last call of this. It keeps the two within a block of each
    // other.
    void keep_in_step();

    static int running_half() { return current_; }  // on this thread

private:
    struct Half {
        ucontext_t context{};
        bool is_done = true;
        bool has_yielded = false;
    };

    void walk_as(int half) noexcept;
    void switch_halves();

    Device& device_;
    const std::function<void(int)>* walk_ = nullptr;
    std::array<Half, 2> halves_;
    static inline thread_local int current_ = 0;
    bool head_start_ = false;
    std::exception_ptr error_;
    std::unique_ptr<std::byte[]> stack_;  // the second half's
};

}  // namespace titanite
