#include "data/record.h"

#include <algorithm>
#include <array>

#include "core/json.h"
#include "data/json_text.h"

namespace titanite {
namespace {

using Keys = std::initializer_list<const char*>;

constexpr const char* accepted_records =
    R"(a line is {"messages": [{"role": "user", "content": "..."}, ...]} or {"text": "..."})";
constexpr const char* accepted_image = R"({"type": "image", "image": "PATH"})";

// Tables that are exported to JSON give every record all the keys, so null counts as missing.
const Json* field(const Json& object, const char* key) {
    const auto found = object.find(key);
    return found == object.end() || found->is_null() ? nullptr : &*found;
}

bool is_empty_string(const Json& value) { return value.is_string() && value.get_ref<const std::string&>().empty(); }

const std::string& text_of(const Json& value, std::string_view what) {
    if (!value.is_string()) throw InputError("{} must be a string, but is of type {}", what, value.type_name());
    return value.get_ref<const std::string&>();
}

const Json& list_of(const Json& value, std::string_view what) {
    if (!value.is_array()) throw InputError("{} must be a list, but is of type {}", what, value.type_name());
    return value;
}

const Json& object_of(const Json& value, std::string_view what) {
    if (!value.is_object()) throw InputError("{} must be an object, but is of type {}", what, value.type_name());
    return value;
}

const Json& required(const Json& object, const char* key, std::string_view owner) {
    if (const Json* value = field(object, key)) return *value;
    throw InputError("{} has no \"{}\"", owner, key);
}

// Other trainers act on these keys. To ignore one would be to train on something that the user did not mean.
void refuse_keys(const Json& object, Keys keys, std::string_view advice) {
    for (const char* key : keys) {
        const Json* value = field(object, key);
        if (value == nullptr || value->empty() || is_empty_string(*value)) continue;
        throw InputError("\"{}\" is not read, and ignoring it would change the meaning; {}", key, advice);
    }
}

void refuse_weights(const Json& object) {
    for (const char* key : {"loss", "loss_scale", "loss_weight", "weight", "train"}) {
        const Json* value = field(object, key);
        if (value == nullptr || *value == 1 || *value == true) continue;
        refuse_keys(object, {key}, "all assistant turns are trained on alike, so remove the key");
    }
}

void refuse_media(const Json& object) {
    refuse_keys(
        object, {"images", "image"},
        fmt::format("put each image into its turn's content, in place of any <image> marker, as {}", accepted_image));
    refuse_keys(object, {"videos", "video", "audios", "audio"}, "only text and images can be trained on");
}

fs::path read_image_path(const Json& part, const fs::path& media_folder) {
    refuse_keys(part, {"min_pixels", "max_pixels", "resized_width", "resized_height"},
                "remove it, and pass --min-pixels or --max-pixels");
    for (const char* key : {"image", "path", "url"}) {
        if (field(part, key) == nullptr) continue;
        const std::string& path = text_of(part[key], "an image's path");
        for (const char* scheme : {"http://", "https://", "file:", "data:"}) {
            if (!path.starts_with(scheme)) continue;
            throw InputError("the image {} is a URL; save it as a file, and give its path", excerpt(path));
        }
        const auto is_control = [](uint8_t byte) { return byte < ' ' || byte == 0x7f; };
        if (path.empty() || path.size() > 4096 || std::any_of(path.begin(), path.end(), is_control)) {
            throw InputError("the image {} is not a file's path", excerpt(path));
        }
        return media_folder / path;
    }
    throw InputError("an image has no path; write it as {}", accepted_image);
}

Part read_part(const Json& part, const fs::path& media_folder) {
    object_of(part, "each part of \"content\"");
    const bool has_image = field(part, "image") != nullptr;
    const Json* stated = field(part, "type");
    const std::string type = stated != nullptr ? text_of(*stated, "\"type\"") : has_image ? "image" : "text";
    if (type == "image") {
        refuse_keys(part, {"text"}, "give the text a part of its own");
        return {.kind = Part::Kind::image, .image = read_image_path(part, media_folder)};
    }
    if (type != "text") {
        throw InputError(R"(a part of type {} is not read; a part is {{"type": "text", "text": "..."}} or {})",
                         excerpt(type), accepted_image);
    }
    refuse_media(part);
    return {.text = text_of(required(part, "text", "a text part"), "\"text\"")};
}

std::vector<Part> read_content(const Json& content, const fs::path& media_folder) {
    if (is_empty_string(content)) return {};
    if (content.is_string()) return {{.text = content.get<std::string>()}};
    if (!content.is_array()) {
        throw InputError("\"content\" must be a string or a list of parts, but is of type {}", content.type_name());
    }
    std::vector<Part> parts;
    for (const Json& part : content) parts.push_back(read_part(part, media_folder));
    return parts;
}

ToolCall read_tool_call(const Json& entry) {
    const Json* function = field(object_of(entry, "a tool call"), "function");
    const Json& call = function != nullptr ? object_of(*function, "\"function\"") : entry;
    const Json& arguments = required(call, "arguments", "a tool call");
    ToolCall result{text_of(required(call, "name", "a tool call"), "a tool's name"), python_json(arguments)};
    if (arguments.is_string()) result.arguments_text = arguments.get<std::string>();
    return result;
}

Role read_role(const Json& message) {
    const std::string& name = text_of(required(message, "role", "it"), "\"role\"");
    for (const Role role : {Role::system, Role::user, Role::assistant, Role::tool}) {
        if (name == role_name(role)) return role;
    }
    throw InputError("unknown role {}; the roles are system, user, assistant and tool", excerpt(name));
}

Turn read_turn(const Json& message, const fs::path& media_folder) {
    Turn turn{read_role(object_of(message, "it"))};
    refuse_weights(message);
    refuse_media(message);
    refuse_keys(message, {"function_call"}, "write it under \"tool_calls\"");
    refuse_keys(message, {"thinking", "reasoning"}, "write it under \"reasoning_content\"");
    if (turn.role != Role::assistant) {
        refuse_keys(message, {"tool_calls", "reasoning_content"}, "only an assistant turn can have it");
    } else {
        if (const Json* reasoning = field(message, "reasoning_content")) {
            turn.reasoning = text_of(*reasoning, "\"reasoning_content\"");
        }
        if (const Json* calls = field(message, "tool_calls")) {
            for (const Json& call : list_of(*calls, "\"tool_calls\"")) turn.tool_calls.push_back(read_tool_call(call));
        }
    }
    if (turn.tool_calls.empty() || field(message, "content") != nullptr) {
        turn.parts = read_content(required(message, "content", "it"), media_folder);
    }
    return turn;
}

Record read_chat(const Json& object, const fs::path& media_folder) {
    refuse_keys(object, {"text"}, "a record has either \"messages\" or \"text\", so remove one");
    refuse_keys(object, {"system", "system_prompt"}, "make it the first message, with the role system");
    refuse_keys(object, {"functions"}, "write it under \"tools\"");
    refuse_keys(object, {"objects", "chat_template_kwargs"}, "write what it stands for into the messages");
    if (object.value("label", Json()) == false) refuse_keys(object, {"label"}, "remove answers that are marked as bad");

    Record record;
    for (const Json& message : list_of(object["messages"], "\"messages\"")) {
        try {
            record.turns.push_back(read_turn(message, media_folder));
        } catch (const InputError& error) {
            throw InputError("message {}: {}", record.turns.size() + 1, error.what());
        }
    }
    if (record.turns.empty()) throw InputError("\"messages\" is empty; remove the line");
    if (const Json* tools = field(object, "tools"); tools != nullptr && !is_empty_string(*tools)) {
        for (const Json& tool : list_of(*tools, "\"tools\""))
            record.tools.push_back(python_json(object_of(tool, "a tool")));
    }
    return record;
}

Json parse_line(std::string_view json) {
    try {
        return parse_json(json);
    } catch (const InputError& error) {
        throw InputError("{}. Each record must be UTF-8 JSON on a line of its own", error.what());
    }
}

std::string first_keys(const Json& object) {
    std::string keys;
    for (auto item = object.begin(); item != object.end() && keys.size() < 100; ++item) {
        keys += (keys.empty() ? "" : ", ") + excerpt(item.key());
    }
    return keys.empty() ? "no keys" : keys;
}

}  // namespace

const char* role_name(Role role) {
    constexpr std::array names{"system", "user", "assistant", "tool"};
    return names[static_cast<size_t>(role)];
}

Record parse_record(std::string_view json, const fs::path& media_folder) {
    const Json object = parse_line(json);
    if (!object.is_object()) throw InputError("found a JSON {}, but {}", object.type_name(), accepted_records);
    const Json* text = field(object, "text");
    const bool is_chat = field(object, "messages") != nullptr;
    if (!is_chat && text == nullptr) throw InputError("found {}, but {}", first_keys(object), accepted_records);

    refuse_keys(object, {"conversations"}, accepted_records);
    refuse_keys(object, {"rejected", "rejected_response", "rejected_messages", "chosen"},
                "preferences cannot be trained on, so keep only the wanted chat, under \"messages\"");
    refuse_weights(object);
    refuse_media(object);
    if (is_chat) return read_chat(object, media_folder);
    return {.text = text_of(*text, "\"text\"")};
}

}  // namespace titanite
