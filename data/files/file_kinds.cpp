#include "data/files/file_kinds.h"

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "data/files/text_file.h"
#include "data/files/token_shard.h"

namespace titanite {
namespace {

using namespace std::string_view_literals;

constexpr int64_t head_units = 1 << 16;
constexpr std::string_view blanks = " \t\r\n";

// peers/parquet_recipe.py runs the command as it stands here.
constexpr const char* parquet_advice =
    R"(Parquet, which titanite does not read. After `pip install pyarrow`, this converts it, images included:
python3 -c 'import base64, json, sys, pyarrow.parquet
plain = lambda v: "data:;base64," + base64.b64encode(v).decode() if isinstance(v, bytes) else str(v)
for batch in pyarrow.parquet.ParquetFile(sys.argv[1]).iter_batches(64):
    for row in batch.to_pylist(): print(json.dumps(row, default=plain))' IN.parquet > OUT.jsonl)";

struct Signature {
    std::string_view bytes;
    const char* advice;
};

constexpr const char* utf32_advice = "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`";
constexpr const char* arrow_advice = "an Arrow table; load it with the datasets library, and call to_json";

constexpr Signature foreign_kinds[] = {
    {"PAR1", parquet_advice},
    {"ARROW1", arrow_advice},
    {"\xff\xff\xff\xff", arrow_advice},
    {"\x1f\x8b", "compressed with gzip; unpack it"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it"},
    {"\xfd\x37zXZ", "compressed with xz; unpack it"},
    {"BZh91AY", "compressed with bzip2; unpack it"},
    {"PK\3\4", "a zip archive or a spreadsheet; unpack it, or export it as JSON"},
    {"\xff\xfe\0\0"sv, utf32_advice},
    {"\0\0\xfe\xff"sv, utf32_advice},
    {"\x8a\xd8\x34\x01", "one of llm.c's multiple-choice files, not a token shard; leave it out"},
    {"version https://git-lfs", "a Git LFS pointer, not the data; run `git lfs pull`"},
};

bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
    return std::find(extensions.begin(), extensions.end(), lower_case(path.extension().string())) != extensions.end();
}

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

// What the file's start says. A file that is not recognised has only `problem`.
struct Finding {
    std::optional<FileKind> kind;
    std::string problem;
    bool is_data = true;  // even if it cannot be read
};

Finding examine(const fs::path& path) {
    File file = File::open(path);
    const int64_t bytes = file.size();
    std::string start(std::min<int64_t>(bytes, 32), '\0');
    file.read(0, start.data(), std::ssize(start));
    if (TokenShard::has_magic(start)) return {FileKind::token_shard};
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
    const bool prose = !starts_like_records(head) && has_extension(path, {".txt", ".text", ".md", ".raw"});
    const bool json = records || head.empty() || head.starts_with('{') || head.starts_with('[') ||
                      outline.find("\n{\"") != outline.npos || has_extension(path, {".json", ".jsonl", ".ndjson"});
    if (!prose && !json) {
        return {
            {},
            "this file is neither JSON nor one of llm.c's token shards (magic 20240520 or 20240801). If it is plain "
            "text, end its name with .txt; if it is a table, export it as JSON",
            has_extension(path, {".bin", ".csv", ".tsv"})};
    }
    if (bytes % encoding.unit_bytes != 0)
        return {{}, "the file is UTF-16, but ends in half a character, so it may be cut off; copy it again"};
    if (prose) return {FileKind::plain_text};
    const bool indented = head.starts_with('{') && past_blanks(head.substr(1)).size() == next_line(head).size();
    return {head.starts_with('[') || indented ? FileKind::json_values : FileKind::json_lines};
}

bool is_media(const fs::path& path) {
    return has_extension(path, {".jpg", ".jpeg", ".png", ".webp", ".gif", ".mp4", ".mkv", ".webm", ".mov", ".avi"});
}

// What other programs, and `prepare`, leave beside their data.
bool describes_data(const fs::path& path) {
    const std::string name = lower_case(path.filename().string());
    const std::string stem = name.substr(0, name.find('.'));
    if ((stem.starts_with("readme_") || stem.starts_with("license-")) && has_extension(path, {".md", ".txt"}))
        return true;
    return stem == "readme" || stem == "license" || stem == "dataset_info" || stem == "dataset_infos" ||
           name == "dataset_dict.json" || name == "skipped.jsonl";
}

bool is_backup(const fs::path& path) { return path.string().ends_with('~') || has_extension(path, {".bak"}); }

// Whether one of the words in the file's name is among these.
bool name_has(const fs::path& path, std::initializer_list<std::string_view> words) {
    std::string name = " " + lower_case(path.filename().string()) + " ";
    std::replace_if(
        name.begin(), name.end(), [](uint8_t letter) { return std::isalpha(letter) == 0; }, ' ');
    return std::any_of(words.begin(), words.end(),
                       [&](std::string_view word) { return name.find(fmt::format(" {} ", word)) != name.npos; });
}

enum class Split { train, validation, test };

// By the words that the Hugging Face hub goes by.
Split split_of(const fs::path& path) {
    if (name_has(path, {"train", "training"})) return Split::train;
    if (name_has(path, {"validation", "valid", "val", "dev"})) return Split::validation;
    return name_has(path, {"test", "testing", "eval", "evaluation"}) ? Split::test : Split::train;
}

// llm.c and the datasets library put all the splits into one folder. One that has no training split is taken to have
// been named for what it does hold.
void keep_one_split(std::vector<fs::path>& files, bool held_out) {
    const auto has = [&](Split split) { return std::ranges::count(files, split, split_of) > 0; };
    const Split kept = has(Split::train) && !held_out ? Split::train
                       : has(Split::validation)       ? Split::validation
                       : has(Split::test)             ? Split::test
                                                      : Split::train;
    const auto others =
        std::ranges::stable_partition(files, [&](const fs::path& path) { return split_of(path) == kept; });
    if (others.empty()) return;
    log::note(fmt::format("{}{}: left out, as of another split than {}; to read a file anyway, name it",
                          others.front().string(),
                          others.size() > 1 ? fmt::format(" and {} more", others.size() - 1) : "",
                          std::array{"training", "validation", "test"}[static_cast<int>(kept)]));
    files.erase(others.begin(), others.end());
}

std::vector<fs::path> list_folder(const fs::path& folder, bool held_out) {
    std::error_code error;
    std::vector<fs::path> entries;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
        if (!entry.path().filename().string().starts_with('.') && !is_media(entry)) entries.push_back(entry);
    }
    if (error) throw InputError("{}: cannot list it: {}", folder.string(), error.message());
    std::sort(entries.begin(), entries.end());

    std::vector<fs::path> files;
    std::vector<fs::path> texts;
    for (const fs::path& path : entries) {
        if (describes_data(path) || is_backup(path) || fs::is_directory(path, error)) continue;
        const Finding finding = examine(path);
        if (finding.is_data) (finding.kind == FileKind::plain_text ? texts : files).push_back(path);
    }
    if (files.empty()) files = texts;  // beside records or shards, they are more likely notes
    if (files.empty()) {
        throw InputError(
            "{}: the folder has no data file, and its subfolders are not searched; name those, or the files",
            folder.string());
    }
    keep_one_split(files, held_out);

    std::vector<fs::path> others;
    std::set_difference(entries.begin(), entries.end(), files.begin(), files.end(), std::back_inserter(others));
    std::string note = fmt::format("{}: reading {}", folder.string(), count_of(std::ssize(files), "file"));
    constexpr size_t most_named = 10;
    for (size_t i = 0; i < std::min(others.size(), most_named); i++)
        note += (i == 0 ? ", and passing over " : ", ") + others[i].filename().string();
    if (others.size() > most_named) note += fmt::format(" and {} more", others.size() - most_named);
    log::note(note);
    return files;
}

}  // namespace

FileKind kind_of_file(const fs::path& path) {
    const Finding finding = examine(path);
    if (!finding.kind) throw InputError("{}:1: {}", path.string(), finding.problem);
    return *finding.kind;
}

std::vector<fs::path> list_data_files(const std::vector<fs::path>& files_and_folders, bool held_out) {
    std::vector<fs::path> files;
    for (const fs::path& path : files_and_folders) {
        std::error_code absent;
        const std::vector<fs::path> more =
            fs::is_directory(path, absent) ? list_folder(path, held_out) : std::vector{path};
        files.insert(files.end(), more.begin(), more.end());
    }
    return files;
}

}  // namespace titanite
