// Tools and calls, from the spellings of other trainers into the one that chat templates read.
#pragma once

#include "core/json.h"

namespace titanite {

// Each takes one or a list, as JSON or as a string that holds JSON, and returns a list.
Json read_tools(const Json& tools);
Json read_tool_calls(const Json& calls, std::string_view what);

// The datasets library gives all of a column's objects the same keys, and fills them with null. If the record shows
// signs of that, its tools and calls lose their nulls. Otherwise a null is meant, and stays.
void drop_padding_nulls(Json& record);

}  // namespace titanite
