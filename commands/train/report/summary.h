// What a finished run shows in the terminal: its loss curve, and how to try the model.
#pragma once

#include <string>

#include <map>

#include "commands/train/report/history.h"

namespace titanite {

// A line that says where the weights with the lowest eval loss are, once the run has ended. Empty without evaluation.
std::string locate_best_weights(const fs::path& out, const History& history);

// From the run's metrics.jsonl, so that it covers the steps before a resume too.
std::string summarize_run(const fs::path& out, bool has_lora, const std::pair<std::string, std::string>& way_to_try);

}  // namespace titanite
