#include "data/chat/chat.h"

#include <algorithm>
#include <set>

#include "data/chat/markers.h"

namespace titanite {
namespace {

const std::string image_markers = std::string(marker::vision_start) + marker::image_pad + marker::vision_end;
const std::string video_markers = std::string(marker::vision_start) + marker::video_pad + marker::vision_end;

Json with_special_tokens(const Json& variables, const Tokenizer& tokenizer) {
    Json all = Json::object();
    for (const auto& [name, id] : tokenizer.named_tokens()) all[name] = tokenizer.decode(id);
    if (variables.is_object()) all.update(variables);
    return all;
}

// Whether the template itself wrote `words` at that place.
bool wrote(const jinja::Text& text, std::span<const TextSource> sources, size_t at, std::string_view words) {
    for (size_t i = 0; i < words.size(); i++) {
        if (at + i == text.size() || text.bytes()[at + i] != words[i] || sources[text.origin(at + i)].is_data())
            return false;
    }
    return true;
}

// A template that loops over a turn's parts says which it is at. Otherwise it is the next, of that turn if there is
// one.
const Part* find_media(std::span<const TextSource> sources, jinja::Origin origin, size_t& next) {
    const int turn = sources[origin].turn;
    const auto fits = [&](const TextSource& source) {
        return source.media != nullptr && (turn == TextSource::no_turn || source.turn == turn);
    };
    if (fits(sources[origin])) return sources[origin].media;
    while (next < sources.size() && !fits(sources[next])) next++;
    if (next == sources.size())
        throw InputError("the chat template writes a place for an image or a video that the chat lacks");
    return sources[next++].media;
}

}  // namespace

ChatTemplate::ChatTemplate(const TemplateSource& source, Tokenizer tokenizer, const Json& variables)
    : program_(source.text, source.name),
      tokenizer_(std::move(tokenizer)),
      variables_(with_special_tokens(variables, tokenizer_)),
      habits_(probe_template(program_, variables_, tokenizer_)),
      has_generation_marks_(program_.has_generation_marks()) {
    std::vector<int32_t>& markers = habits_.markers;
    for (const char* name : {marker::vision_start, marker::vision_end, marker::image_pad, marker::video_pad}) {
        if (const auto id = tokenizer_.find(name)) markers.push_back(*id);
    }
    std::ranges::copy(tokenizer_.split_tokens(), std::back_inserter(markers));
}

std::optional<int32_t> ChatTemplate::end_marker() const {
    return habits_.frame.end_marker.empty() ? std::nullopt : tokenizer_.find(habits_.frame.end_marker);
}

RenderedChat ChatTemplate::render(const Record& record, ChatEnding ending, TrainOn train_on) const {
    Messages messages(record, habits_.shapes, variables_);
    const bool forbids_thinking = ending == ChatEnding::open_answer_without_thinking;
    if (forbids_thinking) messages.variables.set(jinja::Text("enable_thinking"), false);
    jinja::Text text = run_template(program_, messages, ending != ChatEnding::as_given);
    if (forbids_thinking && text.bytes().ends_with("<think>\n")) text.append("\n</think>\n\n");  // it has no switch

    const std::vector<bool> supervised =
        ending != ChatEnding::as_given
            ? std::vector<bool>(text.size())
            : find_supervised(text, messages.sources, record, habits_.frame, train_on, has_generation_marks_);
    RenderedChat chat{cut(text, messages.sources, supervised)};
    chat.warnings = find_losses(record, messages, text, chat.pieces);
    return chat;
}

std::vector<ChatPiece> ChatTemplate::cut(const jinja::Text& text, std::span<const TextSource> sources,
                                         const std::vector<bool>& supervised) const {
    const std::string_view bytes = text.bytes();
    std::vector<ChatPiece> pieces(1);
    size_t start = 0;  // of the last piece's text
    const auto end_piece = [&](size_t end) {
        ChatPiece& piece = pieces.back();
        piece.text = bytes.substr(start, end - start);
        const auto first = supervised.begin() + start, last = supervised.begin() + end;
        for (auto from = std::find(first, last, true); from != last; from = std::find(from, last, true)) {
            const auto to = std::find(from, last, false);
            piece.supervised.push_back({from - first, to - from});
            from = to;
        }
    };
    size_t next_media = 0;
    for (size_t at = 0; at < bytes.size(); at = std::max(at + 1, start)) {
        if (sources[text.origin(at)].is_data()) continue;
        const std::optional<int32_t> token = tokenizer_.added_token_at(bytes.substr(at));
        if (!token || std::ranges::count(habits_.markers, *token) == 0) continue;
        const std::string name = tokenizer_.decode(*token);
        if (!wrote(text, sources, at, name)) continue;
        if (name == marker::image_pad || name == marker::video_pad) {
            throw ChatFormatError("the chat template writes {} without {} and {} round it; pass --chat-format qwen3-vl",
                                  name, marker::vision_start, marker::vision_end);
        }
        end_piece(at);
        ChatPiece& piece = pieces.emplace_back(ChatPiece{token});
        const bool is_image = wrote(text, sources, at, image_markers);
        if (is_image || wrote(text, sources, at, video_markers)) {
            piece.media = find_media(sources, text.origin(at), next_media);
            start = at + (is_image ? image_markers : video_markers).size();
        } else {
            start = at + name.size();
            piece.marker_supervised = std::count(supervised.begin() + at, supervised.begin() + start, true) > 0;
        }
    }
    end_piece(bytes.size());
    return pieces;
}

// The tokens are transformers' whatever the template leaves out, but the user should hear of it.
std::vector<std::string> ChatTemplate::find_losses(const Record& record, const Messages& messages,
                                                   const jinja::Text& text, std::span<const ChatPiece> pieces) const {
    const std::vector<int64_t> shown = messages.count_shown(text);
    std::set<const Part*> shown_media;
    for (const ChatPiece& piece : pieces) {
        if (piece.media != nullptr) shown_media.insert(piece.media);
    }
    std::vector<std::string> warnings;
    for (size_t i = 0; i < shown.size(); i++) {
        const TextSource& source = messages.sources[i];
        if (source.media != nullptr ? shown_media.contains(source.media) : shown[i] >= source.letters) continue;
        const Turn* turn = source.turn == TextSource::no_turn ? nullptr : &record.turns[source.turn];
        std::string lost;
        if (source.media != nullptr) {
            const char* noun = source.media->video ? "video" : "image";
            if (turn->role == Role::user)
                throw ChatFormatError("the chat template has no place for a question's {}; pass --chat-format qwen3-vl",
                                      noun);
            lost = fmt::format("{}s in {} turns", noun, role_name(turn->role));
        } else if (source.kind == TextSource::Kind::field) {
            if (source.key == "reasoning" || source.key == "thinking") {  // other names for reasoning_content
                if (turn->fields.contains("reasoning_content")) continue;
                if (!program_.mentions(source.key))
                    throw InputError(R"(the chat template does not read "{}"; write it under "reasoning_content")",
                                     source.key);
            }
            lost = fmt::format("\"{}\"", source.key);
        } else if (source.kind != TextSource::Kind::content) {
            lost = "tool calls, or their arguments";
        } else if (shown[i] > 0 && turn->role == Role::assistant) {
            lost = "a part of an answer, such as the reasoning of one before the last question";
        } else {
            lost = fmt::format("{} {} turn's text", shown[i] > 0 ? "a part of one" : "one", role_name(turn->role));
        }
        lost.insert(0, "the chat template leaves out ");
        if (std::ranges::count(warnings, lost) == 0) warnings.push_back(std::move(lost));
    }
    return warnings;
}

}  // namespace titanite
