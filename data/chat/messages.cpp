#include "data/chat/messages.h"

#include <algorithm>

#include "data/chat/jinja/strings.h"
#include "data/files/json_text.h"
#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

constexpr jinja::Origin part_syntax_origin = 1;  // shows only if a template prints a list of parts whole

bool is_letter(char byte) { return static_cast<uint8_t>(byte) > ' '; }

// Templates trim a text, and write a think block's tags themselves.
int64_t count_letters(std::string_view text) {
    text = strip_back(strip_front(text, jinja::is_python_space), jinja::is_python_space);
    int64_t letters = std::ranges::count_if(text, is_letter);
    if (text.find("</think>") == text.npos) return letters;
    return letters - std::ssize(std::string_view(text.starts_with("<think>") ? "<think></think>" : "</think>"));
}

}  // namespace

Messages::Messages(const Record& record, const Shapes& shapes, const Json& defaults) {
    const auto set = [&](std::string_view name, jinja::Value value) {
        variables.set(jinja::Text(name), std::move(value));
    };
    set("tools", jinja::None{});
    set("documents", jinja::None{});
    for (const auto& [name, value] : defaults.items()) set(name, value_of(value, jinja::from_template));
    for (const auto& [name, value] : record.variables.items()) {
        if (!value.is_null()) set(name, value_of(value, add({TextSource::Kind::field})));
    }
    if (!record.tools.empty())
        set("tools", value_of(record.tools, add({.kind = TextSource::Kind::field, .key = "tools", .letters = 1})));
    jinja::List messages;
    for (const Turn& turn : record.turns)
        messages.items.push_back(message_of(turn, static_cast<int>(messages.items.size()), shapes));
    set("messages", std::move(messages));
}

std::vector<int64_t> Messages::count_shown(const jinja::Text& text) const {
    std::vector<int64_t> shown(sources.size());
    for (size_t at = 0; at < text.size(); at++) shown[text.origin(at)] += is_letter(text.bytes()[at]) ? 1 : 0;
    return shown;
}

jinja::Origin Messages::add(TextSource source) {
    size += 16;
    sources.push_back(source);
    return static_cast<jinja::Origin>(sources.size() - 1);
}

jinja::Value Messages::text_value(std::string_view text, jinja::Origin origin) {
    check_utf8(text);
    size += std::ssize(text);
    return jinja::Text(text, origin);
}

jinja::Value Messages::value_of(const Json& json, jinja::Origin origin) {
    size += 4;
    if (json.is_string()) return text_value(json.get_ref<const std::string&>(), origin);
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_number_float()) return json.get<double>();
    if (const std::optional<std::string> digits = big_integer_in(json))
        return jinja::BigInteger{std::make_shared<const jinja::Text>(*digits, origin)};
    if (json.is_number()) return json.get<int64_t>();
    if (json.is_array()) {
        jinja::List list;
        for (const Json& item : json) list.items.push_back(value_of(item, origin));
        return list;
    }
    if (!json.is_object()) return jinja::None{};
    jinja::Dict dict;
    for (const auto& [key, item] : json.items())
        dict.entries.emplace_back(text_value(key, origin), value_of(item, origin));
    return dict;
}

jinja::Value Messages::text_of_turn(std::string_view text, int turn) {
    jinja::Value value = text_value(text, add({TextSource::Kind::content, turn}));
    sources.back().letters = count_letters(text);
    return value;
}

jinja::Value Messages::parts_of(const Turn& turn, int index, bool knows_videos) {
    jinja::List parts;
    for (const Part& part : turn.parts) {
        const bool is_text = part.kind == Part::Kind::text;
        const jinja::Value type = jinja::Text(is_text ? "text" : part.video && knows_videos ? "video" : "image");
        jinja::Dict entry{
            {{jinja::Text("type", part_syntax_origin), type}, {type, is_text ? text_of_turn(part.text, index) : type}}};
        if (!is_text) entry.origin = add({TextSource::Kind::media, index, &part});
        parts.items.emplace_back(std::move(entry));
    }
    return parts;
}

jinja::Value Messages::call_of(const Json& call, int turn, bool arguments_as_string) {
    Json arguments = call["function"]["arguments"];
    if (arguments.is_string() && !arguments_as_string) {
        try {
            arguments = parse_json(arguments.get_ref<const std::string&>());
        } catch (const InputError& error) {
            throw InputError("the chat template needs a call's arguments as an object, but they are {}", error.what());
        }
    }
    jinja::Dict whole = *value_of(call, add({.kind = TextSource::Kind::call, .turn = turn, .letters = 1})).dict();
    jinja::Dict function = *whole.find("function")->dict();
    const int64_t letters = arguments.is_string() ? !arguments.get_ref<const std::string&>().empty()
                                                  : arguments.is_structured() && !arguments.empty();
    function.set(jinja::Text("arguments"),
                 value_of(arguments, add({.kind = TextSource::Kind::arguments, .turn = turn, .letters = letters})));
    whole.set(jinja::Text("function"), std::move(function));
    return whole;
}

jinja::Value Messages::message_of(const Turn& turn, int index, const Shapes& shapes) {
    jinja::Dict message{{{jinja::Text("role"), jinja::Text(role_name(turn.role))}},
                        add({TextSource::Kind::turn, index})};
    const auto set = [&](std::string_view key, jinja::Value value) {
        message.entries.emplace_back(jinja::Text(key), std::move(value));
    };
    const int role = static_cast<int>(turn.role);
    const bool has_media =
        std::ranges::any_of(turn.parts, [](const Part& part) { return part.kind != Part::Kind::text; });
    if (turn.content >= Turn::Content::null && shapes.null_content) {
        if (turn.content == Turn::Content::null) set("content", jinja::None{});
    } else if (has_media || (turn.content == Turn::Content::parts ? shapes.parts[role] : !shapes.string[role])) {
        set("content", parts_of(turn, index, shapes.videos));
    } else {
        std::string text;
        for (const Part& part : turn.parts) text += part.text;
        set("content", text_of_turn(text, index));
    }
    for (const auto& [key, value] : turn.fields.items()) {
        check_utf8(key);
        if (key == "tool_calls") {
            jinja::List calls;
            for (const Json& call : value) calls.items.push_back(call_of(call, index, shapes.arguments_as_string));
            set(key, std::move(calls));
            continue;
        }
        set(key, value_of(value, add({.kind = TextSource::Kind::field, .turn = index, .key = key})));
        if (value.is_string() && (key == "reasoning_content" || key == "reasoning" || key == "thinking"))
            sources.back().letters = std::min<int64_t>(count_letters(value.get_ref<const std::string&>()), 1);
    }
    return message;
}

}  // namespace titanite
