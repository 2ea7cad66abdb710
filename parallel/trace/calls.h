// Words for the calls between ranks, which the step's graph, the plan and --log-collectives share.
#pragma once

#include <string>

#include "parallel/mesh.h"

namespace titanite {

enum class Op { kernel, all_gather, reduce_scatter, all_reduce, all_to_all, send, recv, send_recv };
const char* name_of(Op op);
Op op_of(const Call& call);

// A collective's size: what this rank puts in.
inline int64_t input_bytes(const Call& call) { return call.info.reads[0]->bytes(); }

std::string list_ranks(const std::vector<int>& ranks);  // "0-3,8" or "0-60:4", as --place takes them

// The axis that a group lies along, such as "tp", or "fsdp+ep" where two have the same members.
std::string name_of(const Group& group, Mesh& mesh);

// --deterministic leaves only the gathers to NCCL's own collectives.
enum class Transport { mpi, nccl_gathers, nccl };
inline Transport nccl_transport(bool deterministic) {
    return deterministic ? Transport::nccl_gathers : Transport::nccl;
}

// Whether a call is one of NCCL's collectives. Any other is a list of messages.
bool is_left_to_library(const Call& call, Transport transport);

// For a mesh on the null device. Its links carry nothing, but Group does round them what it does round real ones.
Mesh::Connect imitate(Transport transport);

// Prints each call on standard error just before it is made, so after a hang the last lines say where each rank is.
class CallLog final : public Watcher {
public:
    CallLog(Mesh& mesh, Transport transport) : mesh_(mesh), transport_(transport) {}

    void before_call(const Call& call) override;

private:
    std::string arguments(const Call& call) const;

    Mesh& mesh_;
    Transport transport_;
};

// Keeps a watcher on a device while this lives.
class Watching {
public:
    Watching(Device& device, Watcher& watcher) : device_(device), watcher_(watcher) {
        device.watchers.push_back(&watcher);
    }
    Watching(const Watching&) = delete;
    ~Watching() { std::erase(device_.watchers, &watcher_); }

private:
    Device& device_;
    Watcher& watcher_;
};

}  // namespace titanite
