// Tensors by NCCL, from GPU to GPU, while the kernels go on.
#pragma once

#include "kernels/cuda/gpu.h"
#include "parallel/comm/link.h"
#include "parallel/comm/world.h"

namespace titanite {

// `ranks` are the members' ranks in the world, with this one among them. Every rank of the world must call this at
// once, each for the group that it belongs to.
std::unique_ptr<Link> link_by_nccl(const World& world, Gpu& gpu, const std::vector<int>& ranks);

}  // namespace titanite
