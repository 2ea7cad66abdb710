// The layout that the flags ask for.
#pragma once

#include "commands/flags/settings.h"
#include "model/model.h"

namespace titanite {

// An impossible one is an InputError, which names the conflict and the nearest layouts that work. `hosts` has a name
// for each rank. With `planning`, the advice is for `plan` and not for mpirun.
Layout choose_layout(const LayoutSettings& settings, const ModelSpec& spec, const std::vector<std::string>& hosts,
                     bool planning = false);

// What a value of --recompute allows, the least first.
std::vector<Recompute> recompute_choices(std::optional<Recompute> asked);

// As flags, with the layers in each chunk of a pipeline.
std::string describe(const Layout& layout, const ModelConfig& config);

}  // namespace titanite
