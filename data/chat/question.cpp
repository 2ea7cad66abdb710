#include "data/chat/question.h"

#include "data/chat/record_fields.h"

namespace titanite {
namespace {

std::string text_in(const Turn& turn) {
    std::string text;
    for (const Part& part : turn.parts) text += part.text;
    return text;
}

bool is_plain_question(const std::vector<Turn>& turns) {
    const auto is_text = [](const Part& part) { return part.kind == Part::Kind::text; };
    return turns.size() == 1 && std::ranges::all_of(turns[0].parts, is_text);
}

std::string_view final_answer(std::string_view text) {
    constexpr std::string_view think_end = "</think>", blanks = " \t\r\n";
    if (const size_t at = text.rfind(think_end); at != text.npos) text.remove_prefix(at + think_end.size());
    text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
    return text.substr(0, text.find_last_not_of(blanks) + 1);
}

}  // namespace

void complete_question(Json& object) {
    const auto has_any = [&](record_fields::Keys keys) {
        return std::ranges::any_of(keys, [&](const char* key) { return record_fields::field(object, key) != nullptr; });
    };
    if (has_any(record_fields::chat_keys) || has_any({"completion", "text"})) return;
    if (has_any({"prompt"}) && !has_any({"instruction", "query"})) {
        Json prompt = object["prompt"];
        const bool is_chat = prompt.is_array();
        object[is_chat ? "messages" : "instruction"] = std::move(prompt);
        if (is_chat) return;
    }
    if (has_any({"instruction", "query", "input"}) && !has_any({"output", "response"})) object["output"] = "";
}

Question ask(Record record, Encoder::Prompt manner, const Encoder& encoder) {
    if (!record.tokens.empty()) throw SetupError("token shards have no questions; give --data as chats or texts");
    Question question{.reference = record.completion};
    std::vector<Turn>& turns = record.turns;
    if (!turns.empty() && turns.back().role == Role::assistant) {
        question.reference = text_in(turns.back());
        turns.pop_back();
    }
    if (question.reference && question.reference->empty()) question.reference.reset();

    if (record.text || record.completion) {
        manner.text = record.text.value_or(record.prompt);
        manner.raw = true;
    } else if (std::ranges::count(turns, Role::user, &Turn::role) == 0) {
        throw InputError("the chat has no question; add a user turn");
    } else if (is_plain_question(turns) && (manner.raw || !encoder.takes_chats())) {
        manner.text = text_in(turns[0]);
    } else if (manner.raw) {
        throw InputError("--raw continues a text, and this record has several turns, or pictures");
    } else {
        if (manner.system && turns[0].role != Role::system)
            turns.insert(turns.begin(), Turn{Role::system, {{.text = *manner.system}}});
        question.prompt = encoder.encode_question(record, manner.no_think);
        return question;
    }
    question.prompt = encoder.encode_prompt(manner);
    return question;
}

bool is_same_answer(std::string_view first, std::string_view second) {
    return final_answer(first) == final_answer(second);
}

}  // namespace titanite
