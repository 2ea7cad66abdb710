// What carries tensors between the members of one Group: MPI (mpi_link.h) or NCCL (nccl.h).
//
// A link need only exchange bytes, since Group can build every collective from that. A transfer comes after all that
// the device was given before it, and what the device is given after wait() comes after the transfer.
#pragma once

#include <memory>
#include <vector>

#include "core/tensor.h"

struct CUstream_st;

namespace titanite {

// There are no tags: between two members, messages pair up in the order in which they are started.
struct Message {
    int member;
    Tensor tensor;  // contiguous; an empty one is not sent at all
};

class Transfer {
public:
    virtual ~Transfer() = default;
    virtual void wait() = 0;

    // The GPU's stream that it runs on, if it does; for timing it.
    virtual CUstream_st* stream() const { return nullptr; }
};

class Link {
public:
    virtual ~Link() = default;

    // `call` names what the messages are part of, for the report of a hang.
    virtual std::unique_ptr<Transfer> exchange(const char* call, const std::vector<Message>& sends,
                                               const std::vector<Message>& receives) = 0;

    // The library's own collectives, where it says that it has them. They mean what Group's do.
    virtual bool has_own_gather() const { return false; }
    virtual bool has_own_sums() const { return false; }
    virtual std::unique_ptr<Transfer> all_gather(const Tensor& /*whole*/, const Tensor& /*part*/) { return nullptr; }
    virtual std::unique_ptr<Transfer> reduce_scatter(const Tensor& /*part*/, const Tensor& /*whole*/) {
        return nullptr;
    }
    virtual std::unique_ptr<Transfer> all_reduce(const Tensor& /*x*/) { return nullptr; }

    // How long the device has stood waiting for transfers, since the last call.
    virtual double take_wait_seconds() = 0;
};

}  // namespace titanite
