#include "data/files/file_kinds.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/files/text_file.h"
#include "data/files/token_shard.h"

namespace titanite {
namespace {

using namespace std::string_view_literals;

constexpr int64_t head_units = 1 << 16;
constexpr std::string_view blanks = " \t\r\n";

constexpr size_t tar_magic_offset = 257;

constexpr std::pair<std::string_view, FileKind> magic_numbers[] = {
    {"PAR1", FileKind::table},
    {"ARROW1", FileKind::table},
    {"\xff\xff\xff\xff", FileKind::table},  // Arrow as a stream, which the datasets library writes
    {"\x1f\x8b", FileKind::gzip},
    {"\x28\xb5\x2f\xfd", FileKind::compressed},  // zstd
    {"\x50\x2a\x4d\x18", FileKind::compressed},  // pzstd
    {"\xfd\x37zXZ", FileKind::compressed},
    {"BZh91AY", FileKind::compressed},
};

struct Signature {
    std::string_view bytes;
    const char* advice;
};

constexpr const char* utf32_advice = "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`";

constexpr Signature foreign_kinds[] = {
    {"PK\3\4", "a zip archive or a spreadsheet; unpack it, or export it as CSV"},
    {"\xff\xfe\0\0"sv, utf32_advice},
    {"\0\0\xfe\xff"sv, utf32_advice},
    {"\x8a\xd8\x34\x01", "one of llm.c's multiple-choice files, not a token shard; leave it out"},
    {"version https://git-lfs", "a Git LFS pointer, not the data; run `git lfs pull`"},
};

std::string_view past_blanks(std::string_view text) {
    return text.substr(std::min(text.find_first_not_of(blanks), text.size()));
}

std::string_view next_line(std::string_view text) {
    return past_blanks(text.substr(std::min(text.find('\n'), text.size())));
}

// Prose may start with a bracket too, but not with {" or [{".
bool starts_like_records(std::string_view text) {
    if (text.starts_with('[')) text = past_blanks(text.substr(1));
    return text.starts_with('{') && past_blanks(text.substr(1)).starts_with('"');
}

}  // namespace

bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
    const std::string last = lower_case(path.extension().string());
    if (last == ".gz" || last == ".zst" || last == ".zstd" || last == ".xz" || last == ".bz2")
        return has_extension(path.stem(), extensions);
    return std::ranges::count(extensions, last) > 0;
}

Finding examine(File file) {
    const fs::path path = file.path();
    const int64_t bytes = file.size();
    std::string start(std::min<int64_t>(bytes, 512), '\0');
    file.read(0, start.data(), std::ssize(start));
    if (TokenShard::has_magic(start)) return {FileKind::token_shard};
    for (const auto& [magic, kind] : magic_numbers) {
        if (start.starts_with(magic)) return {kind};
    }
    if (start.find("ustar", tar_magic_offset) == tar_magic_offset && start.find('\0') < tar_magic_offset)
        return {FileKind::tar};
    for (const Signature& kind : foreign_kinds) {
        if (start.starts_with(kind.bytes)) return {{}, fmt::format("this file is {}", kind.advice)};
    }

    const Encoding encoding = Encoding::of(file);
    const TextFile text(std::move(file), encoding);
    const std::string outline = text.outline(0, std::min(text.size(), head_units));
    const std::string_view head = past_blanks(outline);
    if (head.empty() && text.size() <= head_units) return {{}, "the file is empty; leave it out", false};

    // Only its name can tell plain text from broken JSON, or from a table, which must not be trained on by mistake.
    const bool records = starts_like_records(head) || starts_like_records(next_line(head));
    const bool prose = !starts_like_records(head) && is_named_as_text(path);
    const bool csv = !starts_like_records(head) && has_extension(path, {".csv", ".tsv"});
    const bool json = records || head.empty() || head.starts_with('{') || head.starts_with('[') ||
                      outline.find("\n{\"") != outline.npos || has_extension(path, {".json", ".jsonl", ".ndjson"});
    if (!prose && !csv && !json) {
        return {
            {},
            "this file is neither JSON, Parquet, Arrow, a tar nor one of llm.c's token shards (magic 20240520 or "
            "20240801). If it is plain text, end its name with .txt, and if it is a spreadsheet's, with .csv or .tsv",
            has_extension(path, {".bin", ".parquet", ".arrow", ".tar"}) || path.extension() == ".gz" ||
                path.extension() == ".zst"};
    }
    if (bytes % encoding.unit_bytes != 0)
        return {{}, "the file is UTF-16, but ends in half a character, so it may be cut off; copy it again"};
    if (prose || csv) return {prose ? FileKind::plain_text : FileKind::csv};
    const bool indented = head.starts_with('{') && past_blanks(head.substr(1)).size() == next_line(head).size();
    return {head.starts_with('[') || indented ? FileKind::json_values : FileKind::json_lines};
}

bool is_named_as_text(const fs::path& path) { return has_extension(path, {".txt", ".text", ".md", ".raw"}); }
bool is_named_as_video(const fs::path& path) { return has_extension(path, {".mp4", ".mkv", ".webm", ".mov", ".avi"}); }

bool is_named_as_media(const fs::path& path) {
    return has_extension(
               path, {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".jfif", ".avif", ".heic"}) ||
           is_named_as_video(path);
}

}  // namespace titanite
