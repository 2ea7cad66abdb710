// llm.c's token shards. A header of 256 little-endian int32s holds a magic number, a version and the count of tokens,
// and then come the tokens: 16 bits each after 20240520 (version 1), and 32 after 20240801 (version 7).
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/extent.h"
#include "core/files.h"

namespace titanite {

class TokenShard {
public:
    static constexpr int64_t header_bytes = 1024;

    static bool has_magic(std::string_view start);

    // Checks the header against the file's size.
    explicit TokenShard(const File& file);

    int64_t size() const { return size_; }
    int64_t token_bytes() const { return token_bytes_; }

    // An InputError gives the cause; the caller knows the place.
    std::vector<int32_t> read(const File& file, int64_t first, int64_t count) const;

private:
    int64_t size_ = 0;
    int64_t token_bytes_ = 0;
};

// Writes FOLDER/shard_000000.bin and so on. They stay hidden until `finish`, so half a data set never passes for whole.
class ShardWriter {
public:
    // Tokens get 16 bits if the vocabulary allows. A folder that already has shards is an InputError.
    ShardWriter(fs::path folder, int64_t vocabulary, int64_t shard_tokens);
    ShardWriter(const ShardWriter&) = delete;
    ~ShardWriter();

    void append(std::span<const int32_t> tokens);
    int64_t finish();  // returns the number of shards

    int64_t tokens() const { return written_; }
    int64_t token_bytes() const { return token_bytes_; }

private:
    int64_t shards() const { return divide_up(written_, shard_tokens_); }
    fs::path path_of(int64_t shard, bool hidden) const;
    void close_shard();

    fs::path folder_;
    int64_t token_bytes_;
    int64_t shard_tokens_;
    int64_t written_ = 0;
    std::optional<File> file_;
};

}  // namespace titanite
