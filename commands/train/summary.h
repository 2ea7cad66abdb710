// What a finished run shows in the terminal: its loss curve, and how to try the model.
#pragma once

#include <string>

#include "commands/flags/options.h"

namespace titanite {

// From the run's metrics.jsonl, so that it covers the steps before a resume too.
std::string summarize_run(const Options& options, bool has_vision, bool has_chat);

}  // namespace titanite
