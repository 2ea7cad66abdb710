#include "data/files/webdataset.h"

#include <algorithm>

#include "core/text.h"
#include "data/chat/record.h"
#include "data/chat/record_fields.h"
#include "data/files/archive_reader.h"
#include "data/files/file_kinds.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

struct TarName {
    std::string whole;
    std::string key;     // with its folder
    std::string ending;  // such as "jpg" or "left.png"
};

// Nothing for folders, links, a README and hidden files, such as those that macOS adds.
std::optional<TarName> name_in_tar(archive_entry* member) {
    const char* path = archive_entry_pathname(member);
    if (path == nullptr || archive_entry_filetype(member) != AE_IFREG) return std::nullopt;
    const std::string whole = fs::path(path).lexically_normal();
    const size_t base = whole.rfind('/') + 1, dot = whole.find('.', base);
    if (dot == base || dot == whole.npos) return std::nullopt;
    if (const std::string stem = lower_case(whole.substr(base, dot - base)); stem == "readme" || stem == "license")
        return std::nullopt;
    return TarName{whole, whole.substr(0, dot), whole.substr(dot + 1)};
}

// Without a byte order mark, Windows's line ends or a last line break.
std::string text_in_tar(std::string_view bytes) {
    if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
    return plain_text(bytes.substr(0, bytes.find_last_not_of("\r\n") + 1));
}

struct TarMedia {
    TarName name;
    Json bytes;
};

// Returns whether the record names any, under a key that is read as an address.
bool embed_named(Json& value, const std::vector<TarMedia>& media, bool is_address, int depth = 0) {
    constexpr std::array keys_of_parts{"image", "image_url", "video", "video_url", "path", "url"};
    bool found = false;
    for (auto item = value.begin(); value.is_structured() && item != value.end(); ++item) {
        const std::string key = value.is_object() ? item.key() : "";
        if (depth == 0 && !is_record_key(key)) continue;
        const bool names_media = depth == 0 ? key.starts_with("image") || key.starts_with("video")
                                            : std::ranges::count(keys_of_parts, key) > 0;
        found |= embed_named(*item, media, value.is_object() ? names_media : is_address, depth + 1);
    }
    if (!is_address || !value.is_string()) return found;
    const auto named = std::ranges::find_if(media, [&](const TarMedia& file) {
        return value == file.name.ending ||
               fs::path(value.get<std::string>()).filename() == fs::path(file.name.whole).filename();
    });
    if (named != media.end()) value = named->bytes;
    return named != media.end();
}

}  // namespace

RecordIndex index_tar(const File& file) {
    constexpr int64_t block = 512;
    const ArchiveReader reader(file, ArchiveReader::Content::tar);
    RecordIndex index;
    std::optional<std::string> key;
    for (bool more = true; more;) {
        archive_entry* member = reader.next_member();
        more = member != nullptr;
        if (!index.spans.empty()) index.spans.back().length = reader.header_offset() - index.spans.back().offset;
        const std::optional<TarName> name = more ? name_in_tar(member) : std::nullopt;
        if (name && std::exchange(key, name->key) != name->key)
            index.spans.push_back({reader.header_offset(), 0, std::ssize(index.spans) + 1});
    }
    if (reader.header_offset() + block > file.size()) throw damaged_file(file.path(), "a tar's last block is missing");
    return index;
}

Json parse_tar_sample(std::string_view members) {
    const ArchiveReader reader(members, "its sample");
    Json record = Json::object(), texts = Json::object();
    std::vector<TarMedia> media;
    std::string key;
    size_t room = members.size();  // a sparse file could claim more
    while (archive_entry* member = reader.next_member()) {
        const std::optional<TarName> name = name_in_tar(member);
        if (!name) continue;
        key = name->key;
        if (std::cmp_greater(archive_entry_size(member), room))
            throw InputError("{} is a sparse file", excerpt(name->whole));
        std::string bytes(archive_entry_size(member), '\0');
        room -= reader.read(bytes);
        if (has_extension(name->whole, {".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"}))
            throw InputError("{} is audio, and only text, images and videos can be trained on", excerpt(name->whole));
        if (is_named_as_media(name->whole)) {
            media.push_back({*name, Json::binary({bytes.begin(), bytes.end()})});
        } else if (name->ending == "json") {
            record = parse_json(bytes);
        } else {
            check_json_limits(0, texts.size());
            texts[name->ending] = text_in_tar(bytes);
        }
    }
    if (!record.is_object()) return record;
    record.update(texts);
    if (record.empty()) {
        throw InputError(
            "{} has no .json or .txt next to it; a sample's files must be neighbours, as with `tar --sort=name`",
            excerpt(key));
    }
    if (embed_named(record, media, false) || media.empty()) return record;
    for (const char* stale : {"image", "images", "video", "videos"}) record.erase(stale);
    for (TarMedia& file : media)
        record[is_named_as_video(file.name.whole) ? "videos" : "images"].push_back(std::move(file.bytes));
    return record;
}

void use_caption(Json& record) {
    const auto has = [&](const char* key) { return record.contains(key); };
    if (!has("txt") || std::ranges::any_of(record_fields::chat_keys, has) || has("instruction") || has("query") ||
        has("completion"))
        return;
    Json sample{{"text", record["txt"]}};
    for (const auto& [key, value] : record.items()) {
        if (key.ends_with(".txt"))
            throw InputError("the sample has a .txt and a .{:.80}; a sample's name ends at its first dot", key);
        if (key == "image" || key == "images" || key == "video" || key == "videos") sample[key] = value;
    }
    record = std::move(sample);
}

}  // namespace titanite
