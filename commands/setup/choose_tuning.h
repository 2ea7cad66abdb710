// From --freeze, --lr-scale, --quantize, the LoRA flags and any adapter to what a run trains.
#pragma once

#include "commands/flags/settings.h"
#include "model/io/peft_adapter.h"

namespace titanite {

// A part or target that matches nothing, or nothing left to train, is an InputError that lists what there is.
Tuning choose_tuning(const ModelSettings& model, const ModelSpec& spec, const PeftAdapter* adapter = nullptr);

bool can_quantize(ModelSpec spec);  // whether the decoder's layers have a frozen matrix

// For the start of a run. Empty if it trains everything alike.
std::string describe_tuning(const ModelSpec& spec);

}  // namespace titanite
