// Tensors by MPI. On the CPU they go as they are. From a GPU they go by way of the host, which is slow, but unlike NCCL
// lets several ranks share one GPU.
#pragma once

#include "kernels/device.h"
#include "parallel/comm/link.h"
#include "parallel/comm/world.h"

namespace titanite {

// `ranks` are the members' ranks in the world.
std::unique_ptr<Link> link_by_mpi(const World& world, Device& device, std::vector<int> ranks);

}  // namespace titanite
