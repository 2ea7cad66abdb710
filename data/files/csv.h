// CSV and TSV, as spreadsheets save them. The first row names the columns, and shows what separates them.
#pragma once

#include "data/chat/record.h"
#include "data/files/record_index.h"

namespace titanite {

class CsvFile {
public:
    // Reads the header, and puts the other rows that are not empty into `index`.
    CsvFile(const TextFile& file, const RecordRules& rules, RecordIndex& index);

    // An empty cell is null. An InputError gives no place.
    Json parse(std::string_view row) const;

    struct Dialect {
        char separator = '\n';      // with one column there is none
        bool skips_spaces = false;  // after a separator, as in a header that was typed "a, b"
    };

private:
    std::vector<std::string> split(std::string_view row) const;

    Dialect dialect_;
    std::vector<std::string> names_;
};

}  // namespace titanite
