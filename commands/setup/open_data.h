// From --data and --seq-len to a data set.
#pragma once

#include "commands/flags/options.h"
#include "data/dataset.h"
#include "parallel/comm/world.h"

namespace titanite {

// For a process that works alone. The encoder must outlive the data set.
Dataset open_dataset(const Options& options, const Encoder& encoder);

// Every rank must call this. Those that do not read open no file, and are told how many samples there are.
Dataset open_dataset(const Options& options, const Encoder& encoder, const World& world, bool reads);

// A line of skipped.jsonl.
std::string skipped_line(const Place& place, const std::string& problem);

}  // namespace titanite
