// From --data and --seq-len to a data set.
#pragma once

#include "commands/flags/settings.h"
#include "data/dataset.h"
#include "parallel/comm/world.h"

namespace titanite {

// Scoring takes the split that a folder holds out, or what --eval-split does, and weighs nothing.
enum class DataUse { training, scoring };

// For a process that works alone. The encoder must outlive the data set.
Dataset open_dataset(const DataSettings& settings, const Encoder& encoder);

// Every rank must call this. Those that do not read open no file, and are told how many samples there are.
Dataset open_dataset(const DataSettings& settings, DataUse use, const Encoder& encoder, const World& world, bool reads);

// A line of skipped.jsonl.
std::string skipped_line(const Place& place, const std::string& problem);

}  // namespace titanite
