#include "data/chat/chat.h"

#include <algorithm>
#include <utility>

#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

constexpr std::string_view think_open = "<think>";
constexpr std::string_view think_close = "</think>";

// A turn's parts, joined. Templates cut and trim this as one string, so each image or video is a byte that
// UTF-8 never has.
struct Content {
    static constexpr char image_byte = '\xff';

    std::string text;
    std::vector<ChatPiece> images;
};

bool is_newline(int32_t character) { return character == '\n'; }
bool is_python_space(int32_t character) { return is_space(character) || (character >= 0x1c && character <= 0x1f); }
std::string_view strip(std::string_view text, CharacterTest test) { return strip_back(strip_front(text, test), test); }
bool is_blank(std::string_view text) { return strip(text, is_space).empty(); }

class Renderer {
public:
    Renderer(const Record& record, const ChatFormat& format) : record_(record), format_(format) {}

    RenderedChat render(ChatEnding ending) {
        check_tools();
        const std::vector<Turn>& turns = record_.turns;
        const bool has_system = !turns.empty() && turns[0].role == Role::system;
        if (has_system || format_.default_system || !record_.tools.empty())
            write_system(has_system ? turns.data() : nullptr);
        const size_t last_question = find_last_question();
        for (size_t index = has_system ? 1 : 0; index < turns.size(); ++index) {
            const Turn& turn = turns[index];
            if (turn.role == Role::assistant) {
                write_answer(turn, index > last_question, index + 1 == turns.size());
            } else if (turn.role == Role::tool) {
                write_tool_result(index);
            } else if (turn.role == Role::system && format_.drops_later_system) {
                warn("the chat template leaves out a system turn that is not the first turn");
            } else {
                open_turn(turn.role);
                write_content(turn);
                close_turn();
            }
        }
        if (ending != ChatEnding::as_given || format_.always_opens_answer) {
            open_answer(ending != ChatEnding::open_answer_without_thinking);
        }
        return std::move(chat_);
    }

private:
    // --- Turns

    void write_system(const Turn* turn) {
        open_turn(Role::system);
        write(format_.system_preamble);
        if (turn != nullptr) {
            write_content(*turn);
        } else {
            write(format_.default_system.value_or(""));
        }
        if (!record_.tools.empty()) {
            if (turn != nullptr || format_.default_system) write("\n\n");
            write(tools_opening);
            for (const std::string& tool : record_.tools) write("\n" + tool);
            write(tools_closing);
        }
        close_turn();
    }

    void write_answer(const Turn& turn, bool after_last_question, bool last) {
        open_turn(Role::assistant);
        supervised_ = true;
        bool said_something = !turn.parts.empty();
        if (format_.thinks) {
            said_something = write_thinking_answer(turn, after_last_question, last);
        } else {
            if (!is_blank(turn.reasoning.value_or(""))) warn("the chat template leaves out \"reasoning_content\"");
            write_content(turn);
        }
        for (const ToolCall& call : turn.tool_calls) {
            if (std::exchange(said_something, true)) write("\n");
            const bool as_given = format_.tools == ChatFormat::Tools::qwen3 && call.arguments_text;
            write(fmt::format("<tool_call>\n{{\"name\": \"{}\", \"arguments\": {}}}\n</tool_call>", call.name,
                              as_given ? *call.arguments_text : call.arguments));
        }
        close_turn();
    }

    // Returns whether the turn has an answer beside its reasoning.
    bool write_thinking_answer(const Turn& turn, bool after_last_question, bool last) {
        const Content content = content_of(turn);
        std::string_view answer = content.text;
        std::string_view reasoning = turn.reasoning ? std::string_view(*turn.reasoning) : take_reasoning(answer);
        if (after_last_question && (last || !reasoning.empty())) {
            write("<think>\n");
            reasoning = strip(reasoning, is_newline);
            if (turn.reasoning) {
                write(reasoning);
            } else {
                write(content, reasoning);
            }
            write("\n</think>\n\n");
            write(content, strip_front(answer, is_newline));
        } else {
            if (!is_blank(reasoning))
                warn("the chat template leaves out the reasoning of answers before the last question");
            write(content, answer);
        }
        return !answer.empty();
    }

    // Takes a think block off the front of `answer`, and returns what was inside.
    std::string_view take_reasoning(std::string_view& answer) {
        const size_t first_close = answer.find(think_close);
        if (first_close == answer.npos) return answer.substr(0, 0);
        const size_t last_close = answer.rfind(think_close);
        const size_t open = answer.rfind(think_open, first_close);
        if (last_close != first_close || (open != answer.npos && !is_blank(answer.substr(0, open)))) {
            warn("the chat template leaves out an answer's text before <think>, and between one </think> and another");
        }
        const size_t start = open == answer.npos ? 0 : open + think_open.size();
        const std::string_view reasoning = strip(answer.substr(start, first_close - start), is_newline);
        answer = strip_front(answer.substr(last_close + think_close.size()), is_newline);
        return reasoning;
    }

    // The results of one round of calls share a user turn.
    void write_tool_result(size_t index) {
        const std::vector<Turn>& turns = record_.turns;
        if (index == 0 || turns[index - 1].role != Role::tool) {
            open_turn(Role::user);
        } else {
            write("\n");
        }
        write("<tool_response>\n");
        write_content(turns[index]);
        write("\n</tool_response>");
        if (index + 1 == turns.size() || turns[index + 1].role != Role::tool) close_turn();
    }

    void open_answer(bool may_think) {
        open_turn(Role::assistant);
        if (!may_think && (format_.thinks || format_.prompt_opens_think)) {
            write("<think>\n\n</think>\n\n");
        } else if (format_.prompt_opens_think) {
            write("<think>\n");
        }
    }

    // The last user turn that is not a tool's result, or else the last turn.
    size_t find_last_question() {
        const std::vector<Turn>& turns = record_.turns;
        for (size_t index = turns.size(); index-- > 0;) {
            if (turns[index].role != Role::user) continue;
            const std::string text = content_of(turns[index]).text;
            if (!text.starts_with("<tool_response>") || !text.ends_with("</tool_response>")) return index;
        }
        return turns.size() - 1;
    }

    void check_tools() const {
        const auto uses_tools = [](const Turn& turn) { return turn.role == Role::tool || !turn.tool_calls.empty(); };
        if (format_.tools != ChatFormat::Tools::none) return;
        if (record_.tools.empty() && std::none_of(record_.turns.begin(), record_.turns.end(), uses_tools)) return;
        throw InputError(
            "the chat uses tools, which titanite writes only in Qwen's way, and the model's chat template does not; "
            "write the calls and results as text, or pass a --chat-format of Qwen's");
    }

    // --- Content

    Content content_of(const Turn& turn) {
        Content content;
        for (const Part& part : turn.parts) {
            if (part.kind == Part::Kind::text) {
                check_utf8(part.text);
                content.text += part.text;
            } else if (shows_images(turn.role)) {
                content.text += Content::image_byte;
                content.images.push_back({.image = part.image, .video = part.video});
            } else {
                warn(fmt::format("the chat template leaves out {} in {} turns", part.video ? "videos" : "images",
                                 role_name(turn.role)));
            }
        }
        return content;
    }

    bool shows_images(Role role) const {
        if (format_.images == ChatFormat::Images::none) {
            throw ChatFormatError(
                "the chat has an image or a video, but the chat format has no place for one; pass --chat-format "
                "qwen3-vl");
        }
        return format_.images == ChatFormat::Images::in_all_turns || role == Role::user || role == Role::tool;
    }

    void write_content(const Turn& turn) {
        const Content content = content_of(turn);
        write(content, format_.trims ? strip(content.text, is_python_space) : content.text);
    }

    // `slice` points into the content's text.
    void write(const Content& content, std::string_view slice) {
        const std::string_view before(content.text.data(), slice.data() - content.text.data());
        auto image = content.images.begin() + std::count(before.begin(), before.end(), Content::image_byte);
        for (size_t at = slice.find(Content::image_byte); at != slice.npos; at = slice.find(Content::image_byte)) {
            write(slice.substr(0, at));
            chat_.pieces.push_back(*image++);
            slice.remove_prefix(at + 1);
        }
        write(slice);
    }

    // --- Pieces

    void open_turn(Role role) {
        const bool llama = format_.markers == ChatFormat::Markers::llama;
        write_marker(llama ? marker::llama_start : marker::chatml_start);
        write(role_name(role));
        if (llama) write_marker(marker::llama_header_end);
        write(llama ? "\n\n" : "\n");
    }

    void close_turn() {
        write_marker(turn_markers(format_).back());
        supervised_ = false;
        if (format_.markers == ChatFormat::Markers::chatml) write("\n");
    }

    void write_marker(std::string_view marker) {
        chat_.pieces.push_back({.marker = std::string(marker), .marker_supervised = supervised_});
    }

    void write(std::string_view text) {
        ChatPiece& piece = chat_.pieces.back();
        if (supervised_) piece.supervised_from = std::min(piece.supervised_from, piece.text.size());
        piece.text += text;
    }

    void warn(const std::string& warning) {
        std::vector<std::string>& warnings = chat_.warnings;
        if (std::find(warnings.begin(), warnings.end(), warning) == warnings.end()) warnings.push_back(warning);
    }

    const Record& record_;
    const ChatFormat& format_;
    RenderedChat chat_;
    bool supervised_ = false;  // from an answer's content to its closing marker
};

}  // namespace

RenderedChat render_chat(const Record& record, const ChatFormat& format, ChatEnding ending) {
    return Renderer(record, format).render(ending);
}

std::vector<std::string_view> turn_markers(const ChatFormat& format) {
    if (format.markers == ChatFormat::Markers::chatml) return {marker::chatml_start, marker::chatml_end};
    return {marker::llama_start, marker::llama_header_end, marker::llama_end};
}

}  // namespace titanite
