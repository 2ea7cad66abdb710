#include "data/chat/record_tools.h"

#include <algorithm>

#include "data/chat/record_fields.h"

namespace titanite {
namespace {

using namespace record_fields;

Json as_list(const Json& value) { return value.is_array() ? value : Json::array({value}); }

// No schema has a parameter that is null, and no program writes that a question has no calls.
bool has_null_property(const Json& tools) {
    if (!tools.is_structured()) return false;
    const Json* properties = field(tools, "properties");
    if (properties != nullptr && properties->is_object() && !properties->contains("properties") &&
        std::ranges::any_of(*properties, [](const Json& one) { return one.is_null(); }) && tools.contains("type"))
        return true;
    return std::ranges::any_of(tools, has_null_property);
}

bool is_padded_question(const Json& message) {
    return message.contains("tool_calls") && message["tool_calls"].is_null() && message.value("role", Json()) == "user";
}

void drop_nulls(Json& value) {
    if (!value.is_structured()) return;
    for (auto item = value.begin(); item != value.end();) {
        drop_nulls(*item);
        item = value.is_object() && item->is_null() ? value.erase(item) : std::next(item);
    }
}

}  // namespace

Json read_tools(const Json& tools) {
    Json descriptions = Json::array();
    for (const Json& entry : as_list(unwrap(tools, "\"tools\""))) {
        Json tool = unwrap(entry, "a tool");
        // ms-swift and LLaMA-Factory put a bare description into this wrapper. transformers writes a list as it is.
        if (!object_of(tool, "a tool").contains("type") && (tools.is_string() || entry.is_string()))
            tool = {{"type", "function"}, {"function", tool.value("function", tool)}};
        descriptions.push_back(std::move(tool));
    }
    return descriptions;
}

Json read_tool_calls(const Json& calls, std::string_view what) {
    Json list = as_list(unwrap(calls, what));
    for (Json& call : list) {
        if (field(object_of(call, "a tool call"), "function") == nullptr) {
            Json wrapped{{"type", "function"}};
            if (call.contains("id")) wrapped["id"] = call["id"];
            for (const char* key : {"type", "id", "function"}) call.erase(key);
            wrapped["function"] = std::move(call);
            call = std::move(wrapped);
        }
        const Json& function = object_of(call["function"], "\"function\"");
        required(function, {"arguments"}, "a tool call");
        text_of(required(function, {"name"}, "a tool call"), "a tool's name");
    }
    return list;
}

void drop_padding_nulls(Json& record) {
    std::vector<Json*> chats;
    for (const Keys keys : {chat_keys, {"prompt", "completion"}}) {
        for (const char* key : keys) {
            if (record.contains(key) && record[key].is_array()) chats.push_back(&record[key]);
        }
    }
    const bool has_tools = record.contains("tools");
    const auto is_padded = [](const Json* chat) { return std::ranges::any_of(*chat, is_padded_question); };
    if (!(has_tools && has_null_property(record["tools"])) && std::ranges::none_of(chats, is_padded)) return;
    if (has_tools) drop_nulls(record["tools"]);
    for (Json* chat : chats) {
        for (Json& message : *chat) {
            if (message.contains("tool_calls")) drop_nulls(message["tool_calls"]);
        }
    }
}

}  // namespace titanite
