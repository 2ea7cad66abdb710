#include "data/chat/record_columns.h"

#include "data/chat/record_fields.h"
#include "data/files/file_kinds.h"

namespace titanite {
namespace {

using namespace record_fields;

bool names_media(const Json* cell) {
    if (cell == nullptr || !cell->is_string()) return false;
    const auto& text = cell->get_ref<const std::string&>();
    return text.size() < 1024 && text.find("://") == text.npos && is_named_as_media(text);
}

// As the datasets library stores an Image, or a list of them.
bool holds_a_file(const Json& cell) {
    const Json& first = cell.is_array() && !cell.empty() ? cell[0] : cell;
    return first.is_object() && first.contains("bytes") && is_bytes(first["bytes"]);
}

}  // namespace

void normalise_columns(Json& object, const RecordRules& rules) {
    const auto unwrap_list = [&](const char* key) {
        const Json* cell = field(object, key);
        const std::string_view text = cell != nullptr && cell->is_string() ? text_of(*cell, key) : std::string_view();
        if (text.starts_with('[') && text.ends_with(']')) object[key] = unwrap(*cell, excerpt(key));
    };
    std::ranges::for_each(chat_keys, unwrap_list);
    std::ranges::for_each(Keys{"history", "images", "videos"}, unwrap_list);
    for (const char* key : {"output", "response"}) {
        if (const Json* cell = field(object, key); cell != nullptr && cell->is_number_integer())
            object[key] = cell->dump();
    }
    const auto has_any = [&](Keys keys) {
        return std::ranges::any_of(keys, [&](const char* key) { return filled_field(object, key) != nullptr; });
    };
    const Keys media{"images", "image", "videos", "video"};
    if (rules.sees_images && !has_any(media) && names_media(field(object, "file_name"))) {
        const std::string name = object["file_name"];
        object[is_named_as_video(name) ? "video" : "image"] = name;
    }
    if (!has_any(media) || has_any(chat_keys) || has_any({"instruction", "query", "input", "prompt"})) return;
    const Json* text = field(object, "text");
    if (text != nullptr && !has_any({"output", "response"}) &&
        text_of(*text, "\"text\"").find("<image>") == std::string::npos) {
        Json caption = *text;
        object.erase("text");
        object["output"] = std::move(caption);
    }
    if (has_any({"output", "response"})) object["instruction"] = "";
}

void check_for_unread_pictures(const Json& object, Record& record) {
    for (const auto& [key, cell] : object.items()) {
        if (is_record_key(key) || key.ends_with("_url") || (!holds_a_file(cell) && !names_media(&cell))) continue;
        const std::string advice =
            fmt::format("pass --columns image={0:.80}, or --columns {0:.80}= to leave it out", key);
        if (holds_a_file(cell))
            throw InputError("the column {} holds a file, which is not read; {}", excerpt(key), advice);
        record.warnings.push_back(
            fmt::format("the record's {} names a picture, which is not read; {}", excerpt(key), advice));
    }
}

}  // namespace titanite
