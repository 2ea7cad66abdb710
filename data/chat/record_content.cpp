#include "data/chat/record_content.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/text.h"
#include "data/chat/record_fields.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

using namespace record_fields;

constexpr const char* accepted_parts =
    R"(a part is {"type": "text", "text": "..."}, {"type": "image", "image": "PATH"} or )"
    R"({"type": "video", "video": "PATH"})";

// What a part, or an entry of a list, points to. OpenAI's form and that of Hugging Face's tables wrap it in objects.
const Json* find_address(const Json& value, const std::string& noun) {
    if (!value.is_object()) return &value;
    for (const std::string& key : std::array<std::string, 6>{noun, noun + "_url", "bytes", "path", "url", "value"}) {
        if (const Json* inner = field(value, key.c_str())) return find_address(*inner, noun);
    }
    return nullptr;
}

// A table holds the file's bytes themselves.
Media media_at(const Json& address, std::string_view what, std::span<const fs::path> roots) {
    if (!is_bytes(address)) return Media::at(text_of(address, what), roots);
    return Media::holding({address.get_binary().begin(), address.get_binary().end()});
}

// JsonConfig may stand beside the address, at any level of its wrapping.
void refuse_settings(const Json& value, Keys keys, std::string_view advice) {
    if (!value.is_object()) return;
    refuse_keys(value, keys, advice);
    for (const Json& inner : value) refuse_settings(inner, keys, advice);
}

Media read_image(const Json& value, std::span<const fs::path> roots) {
    refuse_settings(value, {"min_pixels", "max_pixels", "resized_width", "resized_height"},
                    "remove it, and pass --min-pixels or --max-pixels");
    const Json* address = find_address(value, "image");
    if (address == nullptr) throw InputError("an image has no path; {}", accepted_parts);
    return media_at(*address, "an image's path", roots);
}

Part read_image_part(const Json& value, std::span<const fs::path> roots) {
    return {.kind = Part::Kind::image, .image = read_image(value, roots)};
}

// Qwen's own examples write the rate as a string.
double read_rate(const Json& value) {
    const std::string text = value.is_string()   ? value.get<std::string>()
                             : value.is_number() ? value.dump()
                                                 : value.type_name();
    double rate = 0;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), rate).ptr;
    if (end == text.data() + text.size() && rate >= 1e-6 && rate <= 1e6) return rate;
    throw InputError("a video's \"fps\" is {}; give its frames a second, from 0.000001 to 1000000", excerpt(text));
}

Part read_video_part(const Json& value, std::span<const fs::path> roots) {
    refuse_settings(value, {"min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"},
                    "remove it, and pass --video-max-pixels");
    refuse_settings(value, {"nframes", "num_frames", "min_frames", "max_frames", "raw_fps"},
                    "remove it, and give \"fps\" or pass --video-max-frames");
    refuse_settings(value, {"video_start", "video_end"}, "cut that stretch into a file of its own");
    VideoSource video;
    for (const Json* holder : {field(value, "video_url"), field(value, "video"), &value}) {
        if (holder == nullptr) continue;
        if (const Json* rate = field(*holder, field(*holder, "sample_fps") != nullptr ? "sample_fps" : "fps"))
            video.fps = read_rate(*rate);
    }
    const Json* address = find_address(value, "video");
    if (address == nullptr) throw InputError("a video has no path; {}", accepted_parts);
    if (address->is_array()) {
        if (address->empty()) throw InputError("a video has no frames; list their paths, or give a video file's");
        for (const Json& frame : *address) video.frames.push_back(read_image(frame, roots));
    } else {
        video.file = media_at(*address, "a video's path", roots);
    }
    return {.kind = Part::Kind::video, .video = std::make_shared<VideoSource>(std::move(video))};
}

// In a record's list of videos, ["a.jpg", "b.jpg"] is one video and ["a.mp4", "b.mp4"] are two.
bool is_frame(const Json& entry) {
    if (!entry.is_string()) return false;
    const std::string_view address = entry.get_ref<const std::string&>();
    const std::string ending = lower_case(address.substr(address.size() - std::min<size_t>(address.size(), 5)));
    return address.starts_with("data:image/") || ending.ends_with(".jpg") || ending.ends_with(".png") ||
           ending == ".jpeg" || ending == ".webp";
}

struct MediaKind {
    const char* noun;  // a part's type, and one spelling of the record's list
    const char* plural;
    std::string_view marker;
    Part (*read)(const Json& part_or_entry, std::span<const fs::path> roots);
    bool has_frames = false;
};

constexpr std::array media_kinds{MediaKind{"image", "images", "<image>", read_image_part},
                                 MediaKind{"video", "videos", "<video>", read_video_part, true}};

void refuse_other_media(const Json& object) {
    refuse_keys(object, {"audios", "audio"}, "only text, images and videos can be trained on, so remove it");
}

// "text", or the noun of a kind of media, for all the spellings of those.
std::string type_of(const Json& part) {
    if (const Json* stated = field(part, "type")) {
        std::string_view type = text_of(*stated, "\"type\"");
        if (type.starts_with("input_") || type.starts_with("output_")) type.remove_prefix(type.find('_') + 1);
        if (type.ends_with("_url")) type.remove_suffix(4);
        return std::string(type);
    }
    for (const MediaKind& kind : media_kinds) {
        if (field(part, kind.noun) != nullptr || field(part, (std::string(kind.noun) + "_url").c_str()) != nullptr)
            return kind.noun;
    }
    return "text";
}

}  // namespace

void refuse_media_lists(const Json& object, std::string_view advice) {
    for (const MediaKind& kind : media_kinds) refuse_keys(object, {kind.plural, kind.noun}, advice);
    refuse_other_media(object);
}

ContentReader::ContentReader(const Json& record, const RecordRules& rules, MarkerRule rule)
    : rules_(rules), markers_everywhere_(rule == MarkerRule::everywhere) {
    refuse_other_media(record);
    for (const MediaKind& kind : media_kinds) {
        List& list = lists_.emplace_back(List{.marker = kind.marker});
        const Json* value = any_field(record, {kind.plural, kind.noun});
        if (value == nullptr || is_empty_string(*value)) continue;
        if (!value->is_array() || (kind.has_frames && !value->empty() && is_frame(value->front()))) {
            list.entries.push_back(value);
            continue;
        }
        for (const Json& entry : *value) list.entries.push_back(&entry);
    }
    List &images = lists_[0], &videos = lists_[1];
    if (rule == MarkerRule::image_for_video && images.entries.empty()) videos.marker = images.marker;
}

std::vector<Part> ContentReader::read(const Json& content, Role role, bool supervised) {
    std::vector<Part> parts;
    if (content.is_array()) {
        for (const Json& part : content) {
            refuse_weights(object_of(part, "each part of \"content\""), supervised);
            add_part(part, role, parts);
        }
        return parts;
    }
    if (!content.is_string()) {
        throw InputError("\"content\" must be a string or a list of parts, but is of type {}", content.type_name());
    }
    const auto& text = content.get_ref<const std::string&>();
    for (const MediaKind& kind : media_kinds) {
        if (role != Role::user || text.find(kind.marker) == text.npos) continue;
        stray_marker_ = fmt::format(
            R"(a user's turn has the marker {}, but the record has no "{}"; add that list or, to keep the marker as )"
            R"(text, write the content as [{{"type": "text", "text": "..."}}])",
            kind.marker, kind.plural);
    }
    add_string(text, role, parts);
    return parts;
}

// ms-swift's <img>PATH</img>
void ContentReader::add_string(std::string_view text, Role role, std::vector<Part>& parts) {
    constexpr std::string_view opening = "<img>", closing = "</img>";
    while (rules_.sees_images && (role == Role::user || role == Role::tool)) {
        const size_t open = text.find(opening), close = text.find(closing, open);
        if (close == text.npos) break;
        if (open > 0) add_text(text.substr(0, open), role, parts);
        const size_t path = open + opening.size();
        parts.push_back(read_image_part(text.substr(path, close - path), rules_.media_roots));
        text.remove_prefix(close + closing.size());
    }
    if (!text.empty()) add_text(text, role, parts);
}

void ContentReader::add_part(const Json& part, Role role, std::vector<Part>& parts) {
    const std::string type = type_of(part);
    if (type == "text") {
        refuse_media_lists(part, "give it a part of its own");
        refuse_keys(part, {"image_url", "video_url"}, "give it a part of its own");
        return add_text(text_of(required(part, {"text", "value"}, "a text part"), "\"text\""), role, parts);
    }
    const auto kind =
        std::find_if(media_kinds.begin(), media_kinds.end(), [&](const MediaKind& each) { return each.noun == type; });
    if (kind == media_kinds.end())
        throw InputError("a part of type {} is not read; {}", excerpt(part["type"].get<std::string>()), accepted_parts);
    refuse_keys(part, {"text"}, "give the text a part of its own");
    has_media_ = true;
    // A part that points nowhere stands for the next entry of the list, like a marker.
    const size_t index = kind - media_kinds.begin();
    const bool listed = find_address(part, type) == nullptr && !lists_[index].entries.empty();
    parts.push_back(listed ? take_from_list(index, part) : kind->read(part, rules_.media_roots));
}

void ContentReader::add_text(std::string_view text, Role role, std::vector<Part>& parts) {
    const bool markers_count = markers_everywhere_ || role == Role::user || role == Role::tool;
    size_t done = 0;
    for (size_t at = text.find('<'); markers_count && at != text.npos; at = text.find('<', at + 1)) {
        for (size_t kind = 0; kind < media_kinds.size(); ++kind) {
            if (lists_[kind].entries.empty() || !text.substr(at).starts_with(lists_[kind].marker)) continue;
            if (at > done) parts.push_back({.text = std::string(text.substr(done, at - done))});
            parts.push_back(take_from_list(kind, Json::object()));
            done = at + lists_[kind].marker.size();
        }
    }
    if (done < text.size() || text.empty()) parts.push_back({.text = std::string(text.substr(done))});
}

// Past the list's end it only counts, so that the error can give both numbers.
Part ContentReader::take_from_list(size_t kind, Json part) {
    has_media_ = true;
    List& list = lists_[kind];
    if (list.asked_for++ >= list.entries.size()) return {};
    const Json& entry = *list.entries[list.asked_for - 1];
    part.update(entry.is_object() ? entry : Json{{media_kinds[kind].noun, entry}});
    return media_kinds[kind].read(part, rules_.media_roots);
}

bool ContentReader::has_unused_media() const {
    return std::any_of(lists_.begin(), lists_.end(),
                       [](const List& list) { return list.asked_for < list.entries.size(); });
}

void ContentReader::put_unmarked_media(std::vector<Part>& question) {
    // Beside media that the turns name themselves, a list may as well repeat them.
    const bool has_own = std::ranges::any_of(question, [](const Part& part) { return part.kind != Part::Kind::text; });
    if (has_media_ || has_own || !stray_marker_.empty()) return;
    std::vector<Part> media;
    for (size_t kind = 0; kind < lists_.size(); ++kind) {
        while (lists_[kind].asked_for < lists_[kind].entries.size())
            media.push_back(take_from_list(kind, Json::object()));
    }
    question.insert(question.begin(), media.begin(), media.end());
}

void ContentReader::check_markers_match() const {
    for (size_t index = 0; index < lists_.size(); ++index) {
        const List& list = lists_[index];
        const MediaKind& kind = media_kinds[index];
        if (list.asked_for == list.entries.size()) continue;
        throw InputError("the record lists {}, but its turns have {}; put one marker where each {} belongs",
                         count_of(std::ssize(list.entries), kind.noun),
                         count_of(static_cast<int64_t>(list.asked_for), fmt::format("{} marker", list.marker)),
                         kind.noun);
    }
}

}  // namespace titanite
