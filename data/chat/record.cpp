// Every spelling of a chat becomes a list of messages, and those become turns.
#include "data/chat/record.h"

#include <algorithm>
#include <array>

#include "data/chat/question.h"
#include "data/chat/record_columns.h"
#include "data/chat/record_content.h"
#include "data/chat/record_fields.h"
#include "data/chat/record_pairs.h"
#include "data/chat/record_tools.h"

namespace titanite {
namespace {

using namespace record_fields;

// --- Turns

Role read_role(const std::string& name) {
    if (name == "system" || name == "developer") return Role::system;
    if (name == "user" || name == "human") return Role::user;
    if (name == "assistant" || name == "gpt") return Role::assistant;
    if (name == "tool" || name == "tool_response" || name == "observation" || name == "ipython") return Role::tool;
    throw InputError("unknown role {}; the roles are system, user (or human), assistant (or gpt) and tool",
                     excerpt(name));
}

// Any key that is not about the content or the loss goes to the template, as it does in transformers.
Json fields_of(const Json& message) {
    Json fields;
    for (const auto& [key, value] : message.items()) {
        const bool is_read = key == "role" || key == "from" || key == "content" || key == "value" ||
                             std::ranges::count(weight_keys, key) > 0;
        if (is_read || value.is_null()) continue;
        if (key == "reasoning_content") text_of(value, "\"reasoning_content\"");
        if (key != "tool_calls") {
            fields[key] = value;
        } else if (filled_field(message, "tool_calls") != nullptr) {
            fields[key] = read_tool_calls(value, "\"tool_calls\"");
        }
    }
    return fields;
}

// Calls that are messages of their own belong to the answer before them, unless a think block opens a new one.
void add_calls(Json calls, bool supervised, std::vector<Turn>& turns) {
    constexpr std::string_view think_end = "</think>";
    const std::string text = calls.is_string() ? calls.get<std::string>() : "";
    if (const size_t end = text.find(think_end); text.starts_with("<think>") && end != text.npos) {
        turns.push_back({Role::assistant, {{.text = text.substr(0, end + think_end.size())}}, {}, supervised});
        calls = text.substr(end + think_end.size());
    }
    if (turns.empty() || turns.back().role != Role::assistant)
        turns.push_back({.role = Role::assistant, .supervised = supervised});
    if (turns.back().supervised != supervised)
        throw InputError("this call is part of the answer before it, so give both the same \"loss\"");
    for (Json& call : read_tool_calls(calls, "a tool call"))
        turns.back().fields["tool_calls"].push_back(std::move(call));
}

void add_message(const Json& message, ContentReader& contents, std::vector<Turn>& turns) {
    const std::string& role = text_of(required(object_of(message, "it"), {"role", "from"}, "it"), "\"role\"");
    refuse_media_lists(message, "make it a part of the content, or list it in the record and put a marker here");
    refuse_keys(message, {"tools"}, "move it from the message to the record");
    refuse_keys(message, {"function_call"}, "write it under \"tool_calls\"");
    const bool is_call = role == "function_call" || role == "tool_call";
    const bool is_answer = is_call || read_role(role) == Role::assistant;
    const bool supervised = is_answer && is_weighted(message);
    refuse_weights(message, supervised);
    if (is_call || !is_answer) {
        refuse_keys(message, {"tool_calls", "reasoning_content", "reasoning", "thinking"},
                    "only an assistant turn can have it");
    }
    if (is_call) return add_calls(required(message, {"content", "value"}, "it"), supervised, turns);

    Turn& turn = turns.emplace_back(
        Turn{.role = read_role(role), .supervised = supervised || !is_answer, .fields = fields_of(message)});
    if (turn.fields.contains("tool_calls") && any_field(message, {"content", "value"}) == nullptr) {
        turn.content = message.contains("content") ? Turn::Content::null : Turn::Content::absent;
        return;
    }
    const Json& content = required(message, {"content", "value"}, "it");
    turn.content = content.is_array() ? Turn::Content::parts : Turn::Content::string;
    turn.parts = contents.read(content, turn.role, supervised);
}

Json message_of(const char* role, const Json& content) { return {{"role", role}, {"content", content}}; }

bool says_only(const Turn& turn, const Json& text) {
    return turn.parts.size() == 1 && turn.parts[0].kind == Part::Kind::text && text == turn.parts[0].text;
}

// ms-swift's ShareGPT form, like the Cauldron's, has a question and its answer in one entry.
void add_pair(const Json& pair, ContentReader& contents, std::vector<Turn>& turns) {
    refuse_weights(pair);
    refuse_media_lists(pair, "list it in the record");
    refuse_keys(pair, {"tools", "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"},
                "write the chat as \"messages\", with one turn in each");
    if (const Json* system = filled_field(pair, "system")) {
        const auto latest =
            std::find_if(turns.rbegin(), turns.rend(), [](const Turn& turn) { return turn.role == Role::system; });
        if (latest == turns.rend() || !says_only(*latest, *system))
            add_message(message_of("system", *system), contents, turns);
    }
    add_message(message_of("user", required(pair, {"human", "user"}, "it")), contents, turns);
    add_message(message_of("assistant", required(pair, {"assistant"}, "it")), contents, turns);
}

// The first `prompt_messages` make the prompt.
void read_turns(const Json& object, const Json& messages, size_t prompt_messages, ContentReader& contents,
                Record& record) {
    std::vector<Turn>& turns = record.turns = {};
    const Json* system = any_field(object, {"system", "system_prompt"});
    if (system != nullptr && !is_empty_string(*system)) {
        text_of(*system, "\"system\"");
        const Json& first = messages[0];
        const Json* first_role = any_field(first, {"role", "from"});
        if (first_role == nullptr || (*first_role != "system" && *first_role != "developer")) {
            turns.push_back({Role::system, contents.read(*system, Role::system, false)});
        } else if (required(first, {"content", "value"}, "message 1") != *system) {
            throw InputError("\"system\" differs from the first message, which is a system turn too; remove one");
        }
    }
    for (size_t index = 0; index < messages.size(); ++index) {
        try {
            const Json& message = messages[index];
            const bool is_pair = field(message, "human") != nullptr ||
                                 (field(message, "user") != nullptr && field(message, "role") == nullptr);
            (is_pair ? add_pair : add_message)(message, contents, turns);
        } catch (const InputError& error) {
            throw InputError("message {}: {}", index + 1, error.what());
        }
        if (index + 1 == prompt_messages) record.prompt_turns = turns.size();
    }
}

// --- Records

// These keys are also the names of harmless columns, so the record is read, and a warning says what it is read without.
void warn_of_unread(const Json& object, Keys keys, std::string_view why, Record& record) {
    for (const char* key : keys) {
        const Json* value = filled_field(object, key);
        const auto repeats = [&](const Turn& turn) { return says_only(turn, *value); };
        if (value == nullptr || std::any_of(record.turns.begin(), record.turns.end(), repeats)) continue;
        record.warnings.push_back(fmt::format("the record's \"{}\" is left out, since {}", key, why));
    }
}

bool chat_has(const Record& record, Part::Kind kind) {
    return std::any_of(record.turns.begin(), record.turns.end(), [&](const Turn& turn) {
        return std::any_of(turn.parts.begin(), turn.parts.end(), [&](const Part& part) { return part.kind == kind; });
    });
}

// Whether the text is the chat once more, as some template writes it.
bool is_rendering(const Json* text, const Record& record) {
    if (text == nullptr || !text->is_string()) return false;
    size_t at = 0;
    for (const Turn& turn : record.turns) {
        for (const Part& part : turn.parts) at = text->get_ref<const std::string&>().find(part.text, at);
    }
    return at != std::string::npos;
}

Record read_chat(const Json& object, const Json& messages, const RecordRules& rules, size_t prompt_messages = 0) {
    refuse_keys(object, {"functions"}, "write it under \"tools\"");
    refuse_keys(object, {"objects"}, "write what it stands for into the messages");
    for (const char* key : {"label", "kto_tag"}) {
        if (object.value(key, Json()) == false) refuse_keys(object, {key}, "remove answers that are marked as bad");
    }

    Record record;
    if (const Json* tools = filled_field(object, "tools")) record.tools = read_tools(*tools);
    if (const Json* variables = filled_field(object, "chat_template_kwargs"))
        record.variables = object_of(unwrap(*variables, "\"chat_template_kwargs\""), "\"chat_template_kwargs\"");
    // The rule that the record was written for is the first that uses up its lists.
    for (const MarkerRule rule : {MarkerRule::in_questions, MarkerRule::image_for_video, MarkerRule::everywhere}) {
        ContentReader contents(object, rules, rule);
        read_turns(object, messages, prompt_messages, contents, record);
        if (contents.has_unused_media() && rule != MarkerRule::everywhere) continue;
        const auto question = std::ranges::find(record.turns, Role::user, &Turn::role);
        if (question != record.turns.end()) contents.put_unmarked_media(question->parts);
        contents.check_markers_match();
        record.stray_marker = contents.stray_marker();
        break;
    }
    if (chat_has(record, Part::Kind::video)) {
        refuse_keys(object, {"video_start", "video_end"}, "cut that stretch into a file of its own");
        warn_of_unread(object, {"fps", "sample_fps"}, "a rate belongs in the video's part, or in --video-fps", record);
    }
    for (const char* key : {"label", "kto_tag"}) {  // 0 may be a class, as well as a bad answer's mark
        if (object.value(key, Json()) == 0)
            warn_of_unread(object, {key}, "every answer is trained on; if 0 marks bad ones, remove those", record);
    }
    return record;
}

// ms-swift's record for pre-training.
bool is_lone_answer(const Record& record) {
    const Turn& turn = record.turns[0];
    return record.turns.size() == 1 && turn.role == Role::assistant && turn.supervised && record.tools.is_null() &&
           !turn.fields.contains("tool_calls") && !turn.fields.contains("reasoning_content") &&
           !chat_has(record, Part::Kind::image) && !chat_has(record, Part::Kind::video);
}

Record read_messages(const Json& object, const Json& messages, const RecordRules& rules) {
    refuse_keys(object, {"history"}, "put its turns before the other messages");
    Record record = read_chat(object, list_of(messages, "the chat"), rules);
    constexpr const char* why = "only its messages are read";
    warn_of_unread(object, {"instruction", "query", "input", "output", "response", "completion"}, why, record);
    if (!is_rendering(field(object, "text"), record)) warn_of_unread(object, {"text"}, why, record);
    if (!chat_has(record, Part::Kind::image)) warn_of_unread(object, {"image_url"}, why, record);
    if (!chat_has(record, Part::Kind::video)) warn_of_unread(object, {"video_url"}, why, record);
    if (!is_lone_answer(record)) return record;
    Record document{.text = "", .warnings = record.warnings};
    for (const Part& part : record.turns[0].parts) *document.text += part.text;
    return document;
}

// As in TRL, two strings are joined with no template, unless something else in the record needs one.
Record read_completion(const Json& object, const Json& prompt, const Json& completion, const RecordRules& rules) {
    refuse_keys(object, {"history"}, "put its turns before those of \"prompt\"");
    const auto has = [&](const char* key) { return filled_field(object, key) != nullptr; };
    const bool is_chat =
        prompt.is_array() || completion.is_array() ||
        std::ranges::any_of(std::array{"system", "system_prompt", "tools", "images", "image", "videos", "video"}, has);
    const auto turns_of = [](const Json& side, const char* role, const char* key) {
        return side.is_array() ? side : Json::array({message_of(role, text_of(side, key))});
    };
    Json messages = turns_of(prompt, "user", "\"prompt\"");
    const Json answers = turns_of(completion, "assistant", "\"completion\"");
    if (messages.empty() || answers.empty())
        throw InputError("the prompt or the completion has no turn; remove the record");
    messages.insert(messages.end(), answers.begin(), answers.end());
    Record record = read_chat(object, messages, is_chat ? rules : RecordRules{}, messages.size() - answers.size());
    warn_of_unread(object, {"input", "output", "response", "image_url", "video_url"},
                   "only its prompt and completion are read", record);
    if (is_chat) return record;
    return {
        .prompt = prompt.get<std::string>(), .completion = completion.get<std::string>(), .warnings = record.warnings};
}

Record read_document(const Json& object, const Json& text) {
    refuse_media_lists(object, "only a chat can have media, so write the record as \"messages\"");
    Record record{.text = text_of(text, "\"text\"")};
    warn_of_unread(object,
                   {"system", "system_prompt", "instruction", "query", "input", "output", "response", "completion",
                    "history", "tools", "image_url", "video_url"},
                   "its \"text\" makes it a document; write a chat as \"messages\"", record);
    return record;
}

// Alpaca's instruction, input and output, and ms-swift's query and response, as LLaMA-Factory and ms-swift read them.
Json alpaca_messages(const Json& object) {
    refuse_keys(object, {"context"}, "write it under \"input\"");
    if (any_field(object, {"images", "image"}) == nullptr && any_field(object, {"videos", "video"}) == nullptr)
        refuse_keys(object, {"image_url", "video_url"},
                    R"(list the file under "images" or "videos", and add its marker)");
    Json messages = Json::array();
    if (const Json* history = filled_field(object, "history")) {
        for (const Json& pair : list_of(*history, "\"history\"")) {
            if (!pair.is_array() || pair.size() != 2)
                throw InputError(R"(each entry of "history" must be ["question", "answer"])");
            messages.push_back(message_of("user", pair[0]));
            messages.push_back(message_of("assistant", pair[1]));
        }
    }
    std::string question;
    if (const Json* instruction = any_field(object, {"instruction", "query"}))
        question = text_of(*instruction, "\"instruction\"");
    if (const Json* input = filled_field(object, "input"))
        question += (question.empty() ? "" : "\n") + text_of(*input, "\"input\"");
    const std::string& answer = text_of(required(object, {"output", "response"}, "the record"), "\"output\"");
    messages.push_back(message_of("user", question));
    messages.push_back(message_of("assistant", answer));

    // The original Alpaca table has a column that only repeats the others, inside a prompt for models without chats.
    const Json* text = filled_field(object, "text");
    if (text != nullptr && text_of(*text, "\"text\"").find(answer) == std::string::npos)
        refuse_keys(object, {"text"}, "a record is either a chat or a text, so remove one");
    return messages;
}

InputError unknown_form(const Json& value) {
    std::string found = value.is_object() ? "" : fmt::format("a JSON {}", value.type_name());
    for (auto item = value.begin(); value.is_object() && item != value.end() && found.size() < 100; ++item)
        found += (found.empty() ? "" : ", ") + excerpt(item.key()) + (item->is_null() ? " (empty)" : "");
    return InputError(
        R"(found {}, but a record is an object with "messages", "conversations", "instruction" and "output", )"
        R"("prompt" and "completion", or "text". To read those from other keys, pass --columns, as in )"
        "--columns instruction=question output=answer",
        found.empty() ? "no keys" : found);
}

Record read_any_form(const Json& object, const RecordRules& rules) {
    refuse_weights(object);

    const Json* text = field(object, "text");
    const Json* messages = any_field(object, chat_keys);
    if (messages != nullptr && !messages->empty()) return read_messages(object, *messages, rules);
    const auto has = [&](const char* key) { return field(object, key) != nullptr; };
    const bool asks = has("instruction") || has("query") || (has("input") && !has("completion"));
    const bool answers = filled_field(object, "output") != nullptr || filled_field(object, "response") != nullptr;
    if (asks && (answers || text == nullptr)) return read_chat(object, alpaca_messages(object), rules);
    if (text == nullptr && has("prompt") && has("completion"))
        return read_completion(object, object["prompt"], object["completion"], rules);
    if (text == nullptr) {
        if (messages != nullptr) throw InputError("the chat is empty; remove the record");
        throw unknown_form(object);
    }
    return read_document(object, *text);
}

// A question's pair stands for its chosen side.
Record read_pair(const Json& object, const char* key, const RecordRules& rules) {
    if (rules.use == RecordUse::tokens) {
        throw InputError(
            R"("{}" makes this a pair of preferences, which needs --loss dpo. To train on its wanted chat alone, pass )"
            "--columns, as in --columns messages=chosen rejected=",
            key);
    }
    std::vector<std::string> warnings;
    const auto [chosen, rejected] = split_pair(object, warnings);
    Record record = read_any_form(chosen, rules);
    std::ranges::move(warnings, std::back_inserter(record.warnings));
    record.rejected = std::make_shared<const Record>(read_any_form(rejected, rules));
    return record;
}

}  // namespace

const char* role_name(Role role) {
    constexpr std::array names{"system", "user", "assistant", "tool"};
    return names[static_cast<size_t>(role)];
}

bool is_record_key(std::string_view key) {
    constexpr std::array keys{"instruction",
                              "query",
                              "input",
                              "output",
                              "response",
                              "history",
                              "prompt",
                              "completion",
                              "text",
                              "system",
                              "system_prompt",
                              "images",
                              "image",
                              "videos",
                              "video",
                              "tools",
                              "chat_template_kwargs"};
    return std::ranges::count(chat_keys, key) + std::ranges::count(keys, key) + std::ranges::count(pair_keys, key) > 0;
}

void rename_columns(Json& record, const RecordRules& rules) {
    if (!record.is_object() || rules.columns.empty()) return;
    Json renamed = Json::object();
    for (const auto& [key, column] : rules.columns) {
        if (column.empty() || record.contains(column)) renamed[key] = column.empty() ? Json() : record[column];
    }
    for (const auto& [key, column] : rules.columns) record.erase(column);
    record.update(renamed);
}

Record read_record(Json object, const RecordRules& rules) {
    if (!object.is_object()) throw unknown_form(object);
    normalise_columns(object, rules);
    drop_padding_nulls(object);
    const char* pair_key = find_pair_key(object);
    if (pair_key == nullptr && rules.use == RecordUse::question) complete_question(object);
    Record record = pair_key != nullptr ? read_pair(object, pair_key, rules) : read_any_form(object, rules);
    if (rules.sees_images && !chat_has(record, Part::Kind::image) && !chat_has(record, Part::Kind::video))
        check_for_unread_pictures(object, record);
    return record;
}

}  // namespace titanite
