// The layout that the flags ask for.
#pragma once

#include "commands/flags/options.h"
#include "model/model.h"

namespace titanite {

// An impossible one is an InputError, which names the conflict and the nearest layouts that work. `spec` is the model
// to be run, if there is one. `hosts` has a name for each rank; without it, all are on one.
Layout choose_layout(const Options& options, int ranks, const ModelSpec* spec, std::vector<std::string> hosts = {});

// What a value of --recompute allows, the least first.
std::vector<Recompute> recompute_choices(const std::string& flag);

// As flags, with the layers in each chunk of a pipeline.
std::string describe(const Layout& layout, const ModelConfig& config);

}  // namespace titanite
