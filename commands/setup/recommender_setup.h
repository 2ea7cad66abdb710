// What the flags and the data mean for a recommender.
#pragma once

#include "commands/flags/settings.h"
#include "data/dataset.h"
#include "data/files/feature_records.h"
#include "model/recommender/config.h"

namespace titanite {

// If --model is a recommender, it gets defaults of its own, and a flag or a command that means nothing for it is an
// InputError. Any other settings come back as they are.
Settings with_recommender_defaults(Settings settings);

// Applies --table-optimizer and --shard-table. For another model either is an InputError.
void apply_table_flags(const TableSettings& settings, std::optional<RecommenderConfig>& config);

// The numbering of Criteo's hashes goes on from that in `folder`.
std::shared_ptr<FeatureRules> feature_rules(const RecommenderConfig& config, const fs::path& folder);

// Tells the planner of shardings how long the bags are. Every rank reads the same samples, and so makes the same plan.
void measure_bags(RecommenderConfig& config, const Dataset& dataset);

}  // namespace titanite
