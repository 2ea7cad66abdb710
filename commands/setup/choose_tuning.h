// From --freeze, --lr-scale and the LoRA flags to what a run trains.
#pragma once

#include "commands/flags/options.h"
#include "model/model.h"

namespace titanite {

// A part or target that matches nothing, or nothing left to train, is an InputError that lists what there is.
Tuning choose_tuning(const Options& options, const ModelSpec& spec);

// For the start of a run. Empty if it trains everything alike.
std::string describe_tuning(const ModelSpec& spec);

}  // namespace titanite
