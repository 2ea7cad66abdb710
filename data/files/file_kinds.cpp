#include "data/files/file_kinds.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/files/json_text.h"
#include "data/files/text_file.h"
#include "data/files/token_shard.h"

namespace titanite {
namespace {

constexpr int64_t head_units = 1 << 16;
constexpr std::string_view blanks = " \t\r\n";

constexpr std::pair<std::string_view, FileKind> endings[] = {
    {".json", FileKind::json_lines}, {".jsonl", FileKind::json_lines}, {".ndjson", FileKind::json_lines},
    {".csv", FileKind::csv},         {".tsv", FileKind::csv},          {".txt", FileKind::plain_text},
    {".text", FileKind::plain_text}, {".md", FileKind::plain_text},    {".raw", FileKind::plain_text},
    {".parquet", FileKind::table},   {".arrow", FileKind::table},      {".feather", FileKind::table},
    {".tar", FileKind::tar},         {".gz", FileKind::gzip},          {".tgz", FileKind::gzip},
    {".zst", FileKind::compressed},  {".zstd", FileKind::compressed},  {".xz", FileKind::compressed},
    {".bz2", FileKind::compressed},
};

std::optional<FileKind> kind_by_ending(const fs::path& path) {
    const std::string ending = lower_case(path.extension().string());
    const auto* row = std::ranges::find(endings, ending, &std::pair<std::string_view, FileKind>::first);
    return row == std::end(endings) ? std::nullopt : std::optional(row->second);
}

fs::path unpacked_name(const fs::path& path) {
    if (lower_case(path.extension().string()) == ".tgz") return fs::path(path).replace_extension(".tar");
    return kind_by_ending(path) >= FileKind::gzip ? path.stem() : path;
}

std::string first_bytes(const File& file) {
    std::string start(std::min<int64_t>(file.size(), 64), '\0');
    file.read(0, start.data(), std::ssize(start));
    return start;
}

std::string head_of(File file) {
    const Encoding encoding = Encoding::of(file);
    const TextFile text(std::move(file), encoding);
    return text.outline(0, std::min(text.size(), head_units));
}

std::string_view past_blanks(std::string_view text) {
    return text.substr(std::min(text.find_first_not_of(blanks), text.size()));
}

bool is_blank_head(std::string_view head) { return std::ssize(head) < head_units && past_blanks(head).empty(); }

// Prose may start with a bracket too, but not with {" or [{".
bool starts_like_records(std::string_view text) {
    if (text.starts_with('[')) text = past_blanks(text.substr(1));
    return text.starts_with('{') && past_blanks(text.substr(1)).starts_with('"');
}

}  // namespace

bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
    return std::ranges::count(extensions, lower_case(unpacked_name(path).extension().string())) > 0;
}

std::optional<FileKind> kind_of(File file, bool unpacked) {
    if (TokenShard::has_magic(first_bytes(file))) return FileKind::token_shard;
    const std::optional<FileKind> named = kind_by_ending(unpacked ? unpacked_name(file.path()) : file.path());
    if (named >= FileKind::tar) return named;
    const std::string outline = head_of(std::move(file));
    const std::string_view head = past_blanks(outline);
    if (named > FileKind::json_values && !starts_like_records(head)) return named;
    const bool brace_alone = head.starts_with('{') && head.find('\n') < head.find_first_not_of(blanks, 1);
    if (head.starts_with('[') || brace_alone) return FileKind::json_values;
    return head.starts_with('{') ? FileKind::json_lines : named;
}

void check_readable(File file, std::optional<FileKind> kind) {
    const std::string place = file.path().string() + ":1";
    const std::string start = first_bytes(file);
    if (start.starts_with("version https://git-lfs"))
        throw InputError("{}: this file is a Git LFS pointer, not the data; run `git lfs pull`", place);
    if (kind >= FileKind::token_shard) return;
    const bool is_cut = file.size() % Encoding::of(file).unit_bytes != 0;
    const std::string head = head_of(std::move(file));
    if (is_blank_head(head)) throw InputError("{}: the file is empty; leave it out", place);
    if (!kind || head.find('\0') < 8) {
        throw InputError(
            "{}: this file starts with {}, which is neither JSON nor one of llm.c's token shards (magic 20240520 or "
            "20240801). Text must be UTF-8, or UTF-16 with a byte order mark. Any other kind needs its ending: .txt, "
            ".csv, .tsv, .parquet, .arrow, .tar, .gz, .zst, .xz or .bz2",
            place, excerpt(start.substr(0, 16)));
    }
    if (is_cut)
        throw InputError("{}: the file is UTF-16, but ends in half a character, so it may be cut off; copy it again",
                         place);
}

bool is_blank(const fs::path& path) { return is_blank_head(head_of(File::open(path))); }

bool is_named_as_text(const fs::path& path) { return kind_by_ending(unpacked_name(path)) == FileKind::plain_text; }
bool is_named_as_video(const fs::path& path) { return has_extension(path, {".mp4", ".mkv", ".webm", ".mov", ".avi"}); }

bool is_named_as_media(const fs::path& path) {
    return has_extension(
               path, {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".jfif", ".avif", ".heic"}) ||
           is_named_as_video(path);
}

}  // namespace titanite
