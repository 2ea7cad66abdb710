// Following what a device is given: every kernel, and every call between ranks. The step's graph and
// --log-collectives are built on this, and so can a reader's own instrument be.
#pragma once

#include <string_view>

#include "kernels/op.h"

namespace titanite {

struct Call;  // in parallel/comm/group.h
class Transfer;

// The part of a step that is being issued.
struct Label {
    static constexpr std::string_view recompute = "recompute";  // a pass that MFU does not count

    std::string_view block;  // empty outside the blocks
    std::string_view pass;   // "forward", "backward", "optimizer" and so on
    int micro_batch = -1;

    bool operator==(const Label&) const = default;
};

// All of these come on the main thread, in the order of issue. A GPU does the work later.
class Watcher {
public:
    virtual ~Watcher() = default;

    virtual void before_kernel(const OpInfo& /*info*/) {}
    virtual void after_kernel() {}

    // Round the start of a call. `transfer` is null where nothing really moves.
    virtual void before_call(const Call& /*call*/) {}
    virtual void after_call(const Transfer* /*transfer*/) {}
    virtual void after_wait(int64_t /*number*/) {}  // for the Call with that number
};

}  // namespace titanite
