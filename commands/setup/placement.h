// --place: reading its lists of ranks, and showing the map that they make.
#pragma once

#include "parallel/layout.h"

namespace titanite {

// "0,4,8,12", "0-3", "0-15:4" or a mix of those, in the order given. Each must be below `ranks`, and come once. The
// InputError says only what is wrong, and leaves the place to the caller.
std::vector<int> parse_ranks(const std::string& text, int ranks);

// A layout that has only its lists, hosts and `with_vision`. If any tower is placed, the decoder has a list too.
// `hosts` has a name for each rank.
Layout place_towers(const std::vector<std::string>& places, const std::vector<std::string>& hosts, bool with_vision);

// A line for each host, with the roles of its ranks. While the degrees are not yet chosen, `staged` is false.
std::string map_of_ranks(const Layout& layout, const std::vector<std::string>& hosts, bool staged = true);

}  // namespace titanite
