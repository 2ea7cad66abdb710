// What carries tensors between ranks. It only moves bytes; Group builds the collectives from that.
#pragma once

#include <memory>
#include <vector>

#include "core/tensor.h"

namespace titanite {

// There are no tags: between two ranks, messages pair up in the order in which they are started.
struct Message {
    int peer;       // a rank of the world
    Tensor tensor;  // contiguous; an empty one is not sent at all
};

class Transfer {
public:
    virtual ~Transfer() = default;
    virtual void wait() = 0;
};

class Transport {
public:
    virtual ~Transport() = default;
    virtual std::unique_ptr<Transfer> start(const std::vector<Message>& sends,
                                            const std::vector<Message>& receives) = 0;
};

}  // namespace titanite
