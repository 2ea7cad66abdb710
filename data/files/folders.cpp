#include "data/files/folders.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/error.h"
#include "core/hub.h"
#include "core/log.h"
#include "core/text.h"
#include "data/files/file_kinds.h"

namespace titanite {
namespace {

// What other programs, and `prepare`, leave beside their data.
bool describes_data(const fs::path& path) {
    const std::string name = lower_case(path.filename().string());
    const std::string stem = name.substr(0, name.find('.'));
    if ((stem.starts_with("readme_") || stem.starts_with("license-")) && has_extension(path, {".md", ".txt"}))
        return true;
    return stem == "readme" || stem == "license" || stem == "dataset_info" || stem == "dataset_infos" ||
           name == "dataset_dict.json" || name == "skipped.jsonl" ||
           (name == "state.json" && fs::exists(path.parent_path() / "dataset_info.json")) ||
           (name.starts_with("cache-") && name.ends_with(".arrow"));
}

bool is_backup(const fs::path& path) { return path.string().ends_with('~') || has_extension(path, {".bak"}); }

bool name_has(const fs::path& path, std::string_view word) {
    std::string name = " " + lower_case(path.filename().string()) + " ";
    std::replace_if(
        name.begin(), name.end(), [](uint8_t letter) { return std::isalpha(letter) == 0; }, ' ');
    return name.find(fmt::format(" {} ", word)) != name.npos;
}

enum class Split { train, validation, test };

// The words that the Hugging Face hub goes by. Of several in one name, the first here counts.
constexpr std::pair<std::string_view, Split> split_words[] = {
    {"train", Split::train},      {"training", Split::train}, {"validation", Split::validation},
    {"valid", Split::validation}, {"val", Split::validation}, {"dev", Split::validation},
    {"test", Split::test},        {"testing", Split::test},   {"eval", Split::test},
    {"evaluation", Split::test}};

Split split_of(const fs::path& path) {
    for (const auto& [word, split] : split_words) {
        if (name_has(path, word)) return split;
    }
    return Split::train;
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
        std::stable_partition(files.begin(), files.end(), [&](const fs::path& path) { return split_of(path) == kept; });
    const int64_t left_out = files.end() - others;
    if (left_out == 0) return;
    log::note(fmt::format("{}{}: left out, as of another split than {}; to read a file anyway, name it",
                          others->string(), left_out > 1 ? fmt::format(" and {} more", left_out - 1) : "",
                          std::array{"training", "validation", "test"}[static_cast<int>(kept)]));
    files.erase(others, files.end());
}

// The hub keeps a dataset's files in data/, and the datasets library those of each split in a folder of its name.
// Any other subfolders are subsets, among which the user has to choose.
std::vector<fs::path> data_folders_among(std::vector<fs::path> folders, bool held_out) {
    for (const fs::path& path : folders) {
        if (path.filename() == "data" || path.filename() == "default") return {path};
    }
    const size_t count = folders.size();
    std::erase_if(folders, [](const fs::path& path) {
        const std::string name = lower_case(path.filename().string());
        return std::ranges::none_of(split_words, [&](const auto& entry) { return entry.first == name; });
    });
    if (folders.size() < count && std::ranges::count(folders, Split::train, split_of) == 0) return {};
    keep_one_split(folders, held_out);
    return folders;
}

// The hub names a split's files SPLIT-00000-of-00002.parquet, and two splits may both have "train" in their names.
void check_one_hub_split(const std::vector<fs::path>& files) {
    std::set<std::string> splits;
    for (const fs::path& file : files) {
        const std::string name = file.filename();
        const size_t at = name.find("-00000-of-");
        if (at != name.npos && file.extension() == ".parquet") splits.insert(name.substr(0, at));
    }
    if (splits.size() < 2) return;
    throw InputError("{0}: it has the splits {1}; name the files of those that you want, as in {0}/{2}-*",
                     files[0].parent_path().string(), fmt::join(splits, ", "), *splits.rbegin());
}

// As the hub stores one. A text that lies beside such a folder is a note.
bool holds_a_dataset(const fs::path& folder) {
    const bool is_repository = fs::exists(folder.parent_path() / ".gitattributes");
    std::error_code unreadable;
    return std::ranges::any_of(fs::directory_iterator(folder, unreadable), [&](const fs::path& file) {
        return has_extension(file, {".parquet", ".arrow"}) ||
               (is_repository && has_extension(file, {".json", ".jsonl", ".csv", ".tar"}));
    });
}

std::vector<fs::path> list_folder(const fs::path& folder, bool held_out, bool any_text) {
    std::error_code error;
    std::vector<fs::path> entries;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
        if (!entry.path().filename().string().starts_with('.') && !is_named_as_media(entry)) entries.push_back(entry);
    }
    if (error) throw InputError("{}: cannot list it: {}", folder.string(), error.message());
    std::sort(entries.begin(), entries.end());

    // Beside records or shards, a tar more likely holds their images, and a text some notes.
    std::vector<fs::path> files, tars, texts;
    for (const fs::path& path : entries) {
        if (describes_data(path) || is_backup(path) || fs::is_directory(path, error)) continue;
        const std::optional<FileKind> kind = kind_of(File::open(path));
        if (is_blank(path) || (!kind && !any_text && !has_extension(path, {".bin"})))
            continue;  // a shard may be damaged
        const bool is_text = kind == FileKind::plain_text || (kind >= FileKind::gzip && is_named_as_text(path));
        (has_extension(path, {".tar"}) ? tars : is_text ? texts : files).push_back(path);
    }
    if (files.empty()) {
        std::vector<fs::path> folders = entries;
        std::erase_if(folders, [](const fs::path& path) { return !fs::is_directory(path); });
        if (std::ranges::any_of(folders, holds_a_dataset)) texts.clear();
        files = tars.empty() ? texts : tars;
        const std::vector<fs::path> below = files.empty() ? data_folders_among(folders, held_out) : files;
        if (below.empty()) {
            throw InputError("{}: the folder has no data file; name the files, or one of its subfolders{}",
                             folder.string(), folders.empty() ? "" : ", as in " + folders[0].string());
        }
        if (files.empty()) return list_data_files(below, held_out, any_text);
    }
    keep_one_split(files, held_out);
    check_one_hub_split(files);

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

// OWNER/NAME, and perhaps a subset or a file inside it. Nothing if it is more like a path that was mistyped.
std::optional<fs::path> find_hub_dataset(const fs::path& entry) {
    if (entry.is_absolute() || std::distance(entry.begin(), entry.end()) < 2 || !is_absent(entry)) return std::nullopt;
    const fs::path name = *entry.begin() / *std::next(entry.begin());
    if (!looks_like_hub_name(name)) return std::nullopt;
    try {
        const fs::path folder = find_in_hub_cache(HubKind::dataset, name);
        return entry == name ? folder : folder / entry.lexically_relative(name);
    } catch (const InputError&) {
        if (is_absent(*entry.begin()) && !entry.has_extension()) throw;
        return std::nullopt;
    }
}

}  // namespace

std::vector<fs::path> list_data_files(const std::vector<fs::path>& entries, bool held_out, bool any_text) {
    std::vector<fs::path> files;
    for (const fs::path& entry : entries) {
        const fs::path path = find_hub_dataset(entry).value_or(entry);
        std::error_code absent;
        const std::vector<fs::path> more =
            fs::is_directory(path, absent) ? list_folder(path, held_out, any_text) : std::vector{path};
        files.insert(files.end(), more.begin(), more.end());
    }
    return files;
}

}  // namespace titanite
