// From the words of the data's flags to what data/ takes. An InputError names the flag.
#pragma once

#include "data/chat/labels.h"

namespace titanite {

std::vector<std::pair<std::string, std::string>> parse_columns(const std::vector<std::string>& words,
                                                               bool of_features = false);
Json parse_template_variables(const std::vector<std::string>& words);

// One for each of --data's entries, or none.
std::vector<double> parse_data_weights(const std::vector<std::string>& words, size_t entries);

}  // namespace titanite
