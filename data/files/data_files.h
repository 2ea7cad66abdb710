// The user's files as one list of entries: records, plain texts and token shards. Only an index stays in memory.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "data/chat/record.h"
#include "data/files/file_kinds.h"
#include "data/files/record_index.h"
#include "data/files/token_shard.h"

namespace titanite {

struct Place {
    fs::path file;
    int64_t line = 0;    // from 1; a shard has none
    int64_t record = 0;  // from 1, in a JSON array
    int64_t token = 0;   // from 0, in a shard

    std::string text() const;
    nlohmann::ordered_json json() const;
};

// Threads can share one.
class DataFiles {
public:
    // Media paths start from `media_root` or, where that is empty, from each file's folder.
    // With `text_in_pieces`, a plain text of any size is many small entries.
    DataFiles(const std::vector<fs::path>& files_and_folders, const fs::path& media_root, bool text_in_pieces);

    int64_t size() const { return sources_.back().end; }
    int64_t bytes_indexed() const;
    std::vector<fs::path> paths() const;  // with each folder replaced by its files
    Place place(int64_t entry) const;
    uint32_t checksum(int64_t entry) const;  // of its bytes when they were indexed; 0 for a shard

    const TokenShard* shard(int64_t entry) const;  // null for the other entries
    std::vector<fs::path> shard_paths() const;

    // A bad record is an InputError that gives the cause, but not the place.
    Record read(int64_t entry) const;
    Record read_shard(int64_t entry, int64_t first, int64_t count) const;

private:
    struct Source {
        fs::path path;
        fs::path media_folder;
        FileKind kind;
        int64_t bytes = 0;
        int64_t first = 0;  // of its entries
        int64_t end = 0;
        Encoding encoding;
        RecordIndex index;
        std::vector<uint32_t> checksums;  // one for each span
        std::optional<TokenShard> shard;

        File open() const;
    };

    const Source& source_of(int64_t entry) const;

    std::vector<Source> sources_;
};

}  // namespace titanite
