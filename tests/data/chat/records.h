// A record from its JSON, as a data file's line would give it.
#pragma once

#include "data/chat/record.h"
#include "data/files/json_text.h"

namespace titanite::test {

inline Record parse_record(std::string_view json, const RecordRules& rules = {}) {
    return read_record(parse_json(json), rules);
}

}  // namespace titanite::test
