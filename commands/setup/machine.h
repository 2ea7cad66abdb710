// This rank's device, and its connection to the other ranks.
#pragma once

#include "commands/flags/settings.h"
#include "model/model.h"
#include "parallel/comm/host_share.h"
#include "parallel/comm/world.h"
#include "parallel/mesh.h"
#include "parallel/trace/calls.h"

namespace titanite {

// Of a share of the host's memory. The rest is for the system and the data.
inline int64_t usable_host_memory(int64_t bytes) { return bytes / 8 * 7; }

std::string describe_arithmetic(const ModelSpec& spec);

// Every rank must make one.
struct Machine {
    // `spec` is the model to be run, if there is one. Before one is trained on a GPU, its kernels are checked there.
    Machine(const MachineSettings& settings, Layout chosen, World& world, const ModelSpec* spec = nullptr);
    Machine(const MachineSettings& settings, const LayoutSettings& asked, World& world, const ModelSpec& spec);

    // In FLOP/s, or 0 where it is not known. MFU is a share of this.
    double peak_flops(DType dtype) const;

    std::vector<std::string> hosts;  // of all ranks
    Layout layout;
    HostShare share;
    int data_threads;       // on a GPU, that prepare the batches
    int64_t offload_bytes;  // of the host's memory, that this rank may offload to
    std::unique_ptr<Device> device;
    Transport transport;
    Mesh mesh;
};

}  // namespace titanite
