// The user's files as one list of entries: records, plain texts and token shards. Only an index stays in memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/chat/record.h"
#include "data/files/csv.h"
#include "data/files/file_kinds.h"
#include "data/files/record_index.h"
#include "data/files/token_shard.h"
#include "data/files/unpacked.h"

namespace titanite {

struct Place {
    fs::path file;
    int64_t line = 0;    // from 1: a table's row, or a tar's sample. A shard has none
    int64_t record = 0;  // from 1, in a JSON array
    int64_t token = 0;   // from 0, in a shard

    std::string text() const;
    Json json() const;
};

// Threads can share one.
class DataFiles {
public:
    // Without media roots in the rules, paths start from each file's folder.
    // With `text_in_pieces`, a plain text of any size is many small entries.
    DataFiles(const std::vector<fs::path>& files_and_folders, const RecordRules& rules, bool text_in_pieces);

    int64_t size() const { return sources_.back().end; }
    int64_t bytes_indexed() const;
    std::vector<fs::path> paths() const;  // with each folder replaced by its files
    int64_t first_entry(size_t file) const { return file < sources_.size() ? sources_[file].first : size(); }
    Place place(int64_t entry) const;
    uint32_t checksum(int64_t entry) const;  // of its bytes when they were indexed; 0 for a shard

    const TokenShard* shard(int64_t entry) const;  // null for the other entries
    std::vector<fs::path> shard_paths() const;

    // A bad record is an InputError that gives the cause, but not the place.
    Record read(int64_t entry) const;
    Record read_shard(int64_t entry, int64_t first, int64_t count) const;

    // An InputError if --columns names one that the first records of no file have.
    void check_columns() const;

private:
    struct Source {
        fs::path path;
        RecordRules rules;
        FileKind kind = FileKind::json_lines;
        std::optional<UnpackedCopy> unpacked;  // read instead, if there is one
        int64_t bytes = 0;
        int64_t first = 0;  // of its entries
        int64_t end = 0;
        Encoding encoding;
        RecordIndex index;
        std::vector<uint32_t> checksums;  // one for each span
        std::optional<TokenShard> shard;
        std::optional<CsvFile> csv;

        void identify();
        void make_index(bool text_in_pieces);
        File open() const;
        std::string read_span(int64_t number) const;
        Json parse_span(int64_t number) const;
        Features features_in_span(int64_t number) const;
    };

    const Source& source_of(int64_t entry) const;

    std::vector<Source> sources_;
};

}  // namespace titanite
