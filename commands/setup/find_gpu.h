// Whether this job runs on GPUs, and if so this rank's.
#pragma once

#include "commands/flags/options.h"
#include "model/model.h"
#include "parallel/comm/world.h"

namespace titanite {

struct GpuSearch {
    std::unique_ptr<Device> gpu;  // on every rank, or on none
    std::string why_not;          // if it was wanted
};

// Every rank must call this. `spec` is the model to be run, if there is one. Where a flag demands a GPU, not finding
// one is an InputError.
GpuSearch find_gpu(const Options& options, const World& world, int place_on_host, const ModelSpec* spec);

}  // namespace titanite
