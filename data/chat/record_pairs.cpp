#include "data/chat/record_pairs.h"

#include "data/chat/record.h"
#include "data/chat/record_fields.h"

namespace titanite {
namespace {

using namespace record_fields;

bool is_answer_message(const Json& message) {
    const Json* role = any_field(message, {"role", "from"});
    return role != nullptr &&
           (*role == "assistant" || *role == "gpt" || *role == "function_call" || *role == "tool_call");
}

bool is_question_message(const Json& message) {
    const Json* role = any_field(message, {"role", "from"});
    return role != nullptr && (*role == "user" || *role == "human");
}

// A spreadsheet has its turns as JSON in a string. Any other string is an answer, even one that looks like a list.
void unwrap_turns(Json& object, const char* key) {
    const Json* cell = field(object, key);
    if (cell == nullptr || !cell->is_string() || !text_of(*cell, key).starts_with("[{")) return;
    Json turns = Json::parse(text_of(*cell, key), nullptr, false);
    if (turns.is_array() && any_field(turns[0], {"role", "from"}) != nullptr) object[key] = std::move(turns);
}

// A side is a string, a turn, or a list of turns.
Json turns_of_side(const Json& side) {
    Json turns = side.is_array() ? side : Json::array({side});
    for (Json& turn : turns) {
        if (turn.is_string()) turn = {{"role", "assistant"}, {"content", turn}};
    }
    return turns;
}

// As TRL's implicit prompt: the side repeats the prompt's turns or, where those are not listed, opens with some.
bool is_whole_chat(const Json& side, const Json* prompt) {
    if (!side.is_array() || !side[0].is_object() || is_answer_message(side[0])) return false;
    if (prompt == nullptr || !prompt->is_array()) return true;
    return std::mismatch(prompt->begin(), prompt->end(), side.begin(), side.end()).first == prompt->end();
}

// `object` has the pair's prompt, in any of the forms of a record, and perhaps an answer for the side to replace.
// Without a side, as for ms-swift's chosen one, that answer stays.
Json with_answer(Json object, const Json& side) {
    if (side.is_null()) return object;
    const Json* chat = any_field(object, chat_keys);
    const Json* prompt = field(object, "prompt");
    Json messages;
    if (is_whole_chat(side, prompt)) {
        messages = side;
    } else if (chat != nullptr && !chat->empty()) {
        messages = list_of(*chat, "the chat");
        if (messages.back().contains("assistant")) {  // ms-swift's entry with both a question and its answer
            messages.back()["assistant"] = side;
        } else {
            const bool has_answer = is_answer_message(messages.back());  // which goes, with its calls and their results
            while (has_answer && !messages.empty() && !is_question_message(messages.back()))
                messages.erase(messages.size() - 1);
            for (Json& turn : turns_of_side(side)) messages.push_back(std::move(turn));
        }
    } else if (prompt != nullptr) {
        object["completion"] = side.is_string() ? side : turns_of_side(side);
        for (const char* key : {"instruction", "query", "output", "response", "text"}) object.erase(key);
        return object;
    } else {
        const Json turns = turns_of_side(side);
        if (turns.size() > 1) throw InputError(R"(an answer of several turns needs its prompt under "messages")");
        object.erase("response");
        object["output"] = required(object_of(turns[0], "an answer"), {"content", "value"}, "an answer");
        return object;
    }
    for (const char* key : chat_keys) object.erase(key);
    for (const char* key : {"output", "response", "completion"}) object.erase(key);
    object["messages"] = std::move(messages);
    return object;
}

// Two whole texts: as in TRL, the prompt is what they start with, but for a last space.
void take_out_prompt(Json& object, Json& chosen, Json& rejected, std::vector<std::string>& warnings) {
    constexpr const char* advice =
        R"(the pair has no prompt: no "prompt", "messages" or "instruction", and no start that its sides share. To )"
        "read it from another key, pass --columns, as in --columns instruction=problem";
    if (!chosen.is_string() || !rejected.is_string()) throw InputError("{}", advice);
    const std::string first = chosen, second = rejected;
    size_t end = std::ranges::mismatch(first, second).in1 - first.begin();
    while (end > 0 && (first[end] & 0xc0) == 0x80) end--;  // inside a character
    if (end > 0 && first[end - 1] == ' ') end--;
    if (end == 0) throw InputError("{}", advice);
    for (const auto& [key, value] : object.items()) {
        if (is_record_key(key) || !(value.is_string() || value.is_array())) continue;
        warnings.push_back(fmt::format(
            "the pair's prompt is what its sides start with, and {} is not read; if that is the prompt, pass --columns",
            excerpt(key)));
    }
    object["prompt"] = first.substr(0, end);
    chosen = first.substr(end);
    rejected = second.substr(end);
}

}  // namespace

const char* find_pair_key(const Json& object) {
    for (const char* key : pair_keys) {
        if (filled_field(object, key) != nullptr) return key;
    }
    return nullptr;
}

std::array<Json, 2> split_pair(Json object, std::vector<std::string>& warnings) {
    for (const char* key : {"prompt", "chosen", "rejected", "rejected_response", "rejected_messages"})
        unwrap_turns(object, key);
    const auto side = [&](Keys spellings) {
        const Json* value = any_field(object, spellings);
        if (value != nullptr && (value->empty() || is_empty_string(*value)))
            throw InputError(R"(the pair's "{}" is empty; remove the record)", *spellings.begin());
        return value == nullptr ? Json() : value->is_number() ? Json(value->dump()) : *value;
    };
    Json chosen = side({"chosen"});
    Json rejected = side({"rejected", "rejected_response", "rejected_messages"});
    const Json* own_images = filled_field(object, "rejected_images");
    const Json rejected_images = own_images != nullptr ? *own_images : Json();
    if (rejected.is_null() && own_images != nullptr) rejected = chosen;  // only the pictures differ
    if (rejected.is_null() && own_images == nullptr) throw InputError(R"(the pair has no "rejected"; add it)");
    for (const char* key : pair_keys) object.erase(key);

    const auto has = [&](const char* key) { return filled_field(object, key) != nullptr; };
    const auto has_prompt = [&] {
        return std::ranges::any_of(chat_keys, has) ||
               std::ranges::any_of(std::array{"prompt", "instruction", "query", "input"}, has);
    };
    if (!has_prompt() && has("question")) object["instruction"] = Json(object["question"]);
    if (!has_prompt() && !(is_whole_chat(chosen, nullptr) && is_whole_chat(rejected, nullptr)))
        take_out_prompt(object, chosen, rejected, warnings);
    if (chosen.is_null() && has("prompt") && has("response")) chosen = object["response"];
    // Both sides are chats, or neither is. A column for the system makes chats even of the rows that leave it empty.
    if (has("prompt") && !chosen.is_null() &&
        (!chosen.is_string() || !rejected.is_string() || field(object, "system") != nullptr)) {
        chosen = turns_of_side(chosen);
        rejected = turns_of_side(rejected);
    }

    std::array<Json, 2> sides{with_answer(object, chosen), with_answer(object, rejected)};
    if (!rejected_images.is_null()) {
        sides[1].erase("image");
        sides[1]["images"] = rejected_images;
    }
    return sides;
}

}  // namespace titanite
