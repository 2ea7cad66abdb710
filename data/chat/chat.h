// Writes a chat out by the model's own template. The result is cut at the markers and images that the template wrote,
// so nothing that a turn says can pass for one.
#pragma once

#include "core/extent.h"
#include "data/chat/chat_format.h"
#include "data/chat/template_probe.h"

namespace titanite {

// No chat can be rendered for this model, so skipping the sample would not help.
class ChatFormatError : public SetupError {
public:
    using SetupError::SetupError;
};

// A marker, or an image or a video with the markers round it, and then the text up to the next.
// The first piece has only text.
struct ChatPiece {
    std::optional<int32_t> marker;
    bool marker_supervised = false;
    const Part* media = nullptr;  // in the record
    std::string text;
    std::vector<Extent> supervised;  // in `text`
};

struct RenderedChat {
    std::vector<ChatPiece> pieces;
    std::vector<std::string> warnings;  // what the template left out
};

enum class ChatEnding { as_given, open_answer, open_answer_without_thinking };

// Threads can share one.
class ChatTemplate {
public:
    // `variables` is an object, to which the tokenizer adds its special tokens. A template that cannot be read, or
    // cannot write a plain chat, is an InputError.
    ChatTemplate(const TemplateSource& source, Tokenizer tokenizer, const Json& variables);

    RenderedChat render(const Record& record, ChatEnding ending, TrainOn train_on = TrainOn::answers) const;

    std::span<const int32_t> markers() const { return habits_.markers; }  // in a turn's text, these stay text
    std::optional<int32_t> end_marker() const;
    bool reads(std::string_view variable) const { return program_.mentions(variable); }

private:
    std::vector<ChatPiece> cut(const jinja::Text& text, std::span<const TextSource> sources,
                               const std::vector<bool>& supervised) const;
    std::vector<std::string> find_losses(const Record& record, const Messages& messages, const jinja::Text& text,
                                         std::span<const ChatPiece> pieces) const;

    jinja::Template program_;
    Tokenizer tokenizer_;
    Json variables_;
    TemplateHabits habits_;
    bool has_generation_marks_;
};

}  // namespace titanite
