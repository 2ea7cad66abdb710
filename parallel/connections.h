// Which ranks send each other messages, and what NCCL's connections take of a GPU's memory.
//
// NCCL sets up a communicator's collectives when it is made, but connects two ranks only at their first message. By
// then the tensors would have all the memory, so the first messages are sent at the start.
#pragma once

#include "parallel/mesh.h"

namespace titanite {

// The most that NCCL 2.28 takes over NVLink, by its source. Peers on other hosts share a few small buffers.
constexpr int64_t communicator_bytes = 1085 << 20;
constexpr int64_t peer_bytes = 384 << 20;

struct Connections {
    Group* group;
    std::vector<int> peers;  // the members on this rank's host with which it may exchange messages, ascending
};

// One for each of this rank's groups. `with_all` is for --deterministic, whose sums are made of messages.
std::vector<Connections> connections_of(Mesh& mesh, bool with_all);

int64_t nccl_bytes(const std::vector<Connections>& all);

// Every rank must call this.
void connect_peers(const std::vector<Connections>& all);

}  // namespace titanite
