// Finds where the records of a file lie, in one pass that parses none of them.
#pragma once

#include <map>
#include <vector>

#include "data/files/text_file.h"

namespace titanite {

constexpr int64_t longest_record = int64_t{256} << 20;  // in bytes

struct RecordIndex {
    struct Span {
        int64_t offset = 0;  // in code units
        int64_t length = 0;
        int64_t line = 1;
    };

    std::vector<Span> spans;
    std::map<int64_t, const char*> problems;  // faults between records, by the span that takes the blame
    bool is_array = false;
};

// Lines that are not blank.
RecordIndex index_lines(const TextFile& file);

// The elements of one JSON array, or indented objects one after another. If a record's brackets or quotes do not
// match, nothing shows where the next starts, so that is an InputError.
RecordIndex index_values(const TextFile& file);

// Plain text, in pieces that give the same tokens as the whole.
RecordIndex index_pieces(const TextFile& file);

}  // namespace titanite
