#include "data/files/token_shard.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/error.h"

namespace titanite {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Header {
    int32_t magic = 0;
    int32_t version = 0;
    int32_t tokens = 0;
    std::array<int32_t, 253> unused{};
};
static_assert(sizeof(Header) == TokenShard::header_bytes);

constexpr Header narrow{20240520, 1};
constexpr Header wide{20240801, 7};

}  // namespace

bool TokenShard::has_magic(std::string_view start) {
    int32_t magic = 0;
    if (start.size() >= sizeof magic) std::memcpy(&magic, start.data(), sizeof magic);
    return magic == narrow.magic || magic == wide.magic;
}

TokenShard::TokenShard(const File& file) {
    const std::string name = file.path().string();
    if (file.size() < header_bytes)
        throw InputError("{}: the token shard is cut off inside its header; copy or make it again", name);
    Header header;
    file.read(0, &header, sizeof header);
    if (header.magic != narrow.magic && header.magic != wide.magic)
        throw InputError("{}: this is not a token shard; make one with `titanite prepare`", name);
    if (header.version != narrow.version && header.version != wide.version) {
        throw InputError("{}: the token shard has version {}, not {} or {}; make it again with `titanite prepare`",
                         name, header.version, narrow.version, wide.version);
    }
    size_ = header.tokens;
    token_bytes_ = header.magic == narrow.magic ? 2 : 4;
    if (size_ * token_bytes_ != file.size() - header_bytes) {
        throw InputError(
            "{}: the token shard's header promises {} tokens of {} bytes, but {} bytes follow, so it is cut off or "
            "damaged; copy or make it again",
            name, size_, token_bytes_, file.size() - header_bytes);
    }
}

std::vector<int32_t> TokenShard::read(const File& file, int64_t first, int64_t count) const {
    EXPECT(first >= 0 && count >= 0 && first + count <= size_);
    const int64_t offset = header_bytes + first * token_bytes_;
    if (token_bytes_ == 2) {
        std::vector<uint16_t> tokens(count);
        file.read(offset, tokens.data(), 2 * count);
        return {tokens.begin(), tokens.end()};
    }
    std::vector<int32_t> tokens(count);
    file.read(offset, tokens.data(), 4 * count);
    for (const int32_t token : tokens) {
        if (token >= 0) continue;
        throw InputError("there is a token {}, which no vocabulary has; make the shard again",
                         static_cast<uint32_t>(token));
    }
    return tokens;
}

ShardWriter::ShardWriter(fs::path folder, int64_t vocabulary, int64_t shard_tokens)
    : folder_(std::move(folder)), token_bytes_(vocabulary <= 1 << 16 ? 2 : 4), shard_tokens_(shard_tokens) {
    EXPECT(shard_tokens > 0 && shard_tokens <= INT32_MAX);
    // Old shards that the new ones did not replace would be trained on with them.
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
        if (!entry.path().filename().string().starts_with("shard_") || entry.path().extension() != ".bin") continue;
        throw InputError("{} already holds shards; delete them, or choose another folder", folder_.string());
    }
}

ShardWriter::~ShardWriter() {
    std::error_code absent;
    for (int64_t shard = 0; shard <= shards(); shard++) fs::remove(path_of(shard, true), absent);
}

fs::path ShardWriter::path_of(int64_t shard, bool hidden) const {
    return folder_ / fmt::format("{}shard_{:06}.bin", hidden ? "." : "", shard);
}

void ShardWriter::append(std::span<const int32_t> tokens) {
    while (!tokens.empty()) {
        if (!file_) file_ = File::create(path_of(shards(), true));
        const int64_t first = written_ % shard_tokens_;
        const int64_t count = std::min(std::ssize(tokens), shard_tokens_ - first);
        const int64_t offset = TokenShard::header_bytes + first * token_bytes_;
        if (token_bytes_ == 2) {
            file_->write(offset, std::vector<uint16_t>(tokens.begin(), tokens.begin() + count).data(), 2 * count);
        } else {
            file_->write(offset, tokens.data(), 4 * count);
        }
        tokens = tokens.subspan(count);
        written_ += count;
        if (first + count == shard_tokens_) close_shard();
    }
}

void ShardWriter::close_shard() {
    Header header = token_bytes_ == 2 ? narrow : wide;
    header.tokens = static_cast<int32_t>(written_ - (shards() - 1) * shard_tokens_);
    file_->write(0, &header, sizeof header);
    file_->sync();
    file_.reset();
}

int64_t ShardWriter::finish() {
    if (file_) close_shard();
    for (int64_t shard = 0; shard < shards(); shard++) fs::rename(path_of(shard, true), path_of(shard, false));
    return shards();
}

}  // namespace titanite
