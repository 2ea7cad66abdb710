// Which files a --data entry stands for.
#pragma once

#include <vector>

#include "core/files.h"

namespace titanite {

// A folder stands for the data files in it, in order of name, and a dataset's name for its folder in the hub cache.
// Where the names tell of several splits, that is those of training, or else one that is held out. What is passed over
// goes into a note. With `any_text`, as for Criteo's days, a text needs no ending to count as data.
std::vector<fs::path> list_data_files(const std::vector<fs::path>& entries, bool held_out = false,
                                      bool any_text = false);

}  // namespace titanite
