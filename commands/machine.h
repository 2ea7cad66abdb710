// This rank's device, and its connection to the other ranks.
#pragma once

#include "commands/options.h"
#include "model/model.h"
#include "parallel/host_share.h"
#include "parallel/mesh.h"
#include "parallel/world.h"

namespace titanite {

// Every rank must make one.
struct Machine {
    // `spec` is the model to be run, if there is one. Before one is trained on a GPU, its kernels are checked there.
    Machine(const Options& options, World& world, const ModelSpec* spec = nullptr);

    // In FLOP/s, or 0 where it is not known. MFU is a share of this.
    double peak_flops(DType dtype) const;

    std::vector<std::string> hosts;  // of all ranks
    Layout layout;
    HostShare share;
    std::unique_ptr<Device> device;
    Mesh mesh;
};

}  // namespace titanite
