// A recommender's records: {"label": 1, "dense": [0.5, ...], "sparse": [[7, 7, 12], [], ...]}
//
// A bad one is an InputError that gives the cause, but not the place.
#pragma once

#include <optional>

#include "core/json.h"
#include "data/features.h"
#include "data/files/criteo.h"

namespace titanite {

// What the model says of how they are read.
struct FeatureRules {
    int64_t dense_features = 0;
    std::vector<std::string> table_names;
    std::vector<int64_t> table_rows;
    CriteoNumbering criteo;  // grows with each data set that is opened, and must not be in use meanwhile
};

Features read_features(const Json& record);

// The same from a line of JSON that has just those keys and numbers, and nothing for any other. A step can take less
// time than building its records as Json would.
std::optional<Features> read_plain_features(std::string_view line);

void check_features(const Features& sample, const FeatureRules& rules);

}  // namespace titanite
