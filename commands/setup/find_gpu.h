// Whether this job runs on GPUs, and if so this rank's.
#pragma once

#include "commands/flags/settings.h"
#include "model/model.h"
#include "parallel/comm/world.h"

namespace titanite {

struct GpuSearch {
    std::unique_ptr<Device> gpu;  // on every rank, or on none
    std::string why_not;          // if it was wanted
};

// What `--dtype auto` stands for. Every rank must call this.
DType usual_dtype(const MachineSettings& settings, Command command, const World& world);

// Every rank must call this. `spec` is the model to be run, if there is one. A GPU that cannot be used is an
// InputError, as is finding none where a flag demands one.
GpuSearch find_gpu(const MachineSettings& settings, const World& world, int place_on_host, const ModelSpec* spec);

// An InputError unless a GPU of that architecture has FP8.
void require_fp8(const std::string& gpu, int architecture);

}  // namespace titanite
