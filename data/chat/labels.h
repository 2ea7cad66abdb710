// Which bytes of a rendered chat are supervised. That follows from where each byte came from, and never from what a
// turn says.
#pragma once

#include "data/chat/messages.h"

namespace titanite {

enum class TrainOn { answers, last_answer, all };

// What a template writes round an answer. The answer runs from after the header to the end marker, inclusive.
struct AnswerFrame {
    std::string header;
    std::string end_marker;
};

// A part of the text in which no other turn has a byte.
struct Stretch {
    static constexpr size_t none = std::string::npos;

    int turn = TextSource::no_turn;
    size_t lead = 0;   // where the stretch before it ended
    size_t first = 0;  // of the bytes that are the turn's data, or were written in its turn of a loop
    size_t end = 0;
    size_t first_data = none;  // of its data alone
    size_t end_data = 0;
    size_t next_data = none;  // another turn's
    bool is_looped = false;   // some of it was written in its turn of a loop

    // The template's text before and after the data.
    std::string_view before(std::string_view text) const { return text.substr(lead, std::min(first_data, end) - lead); }
    std::string_view after(std::string_view text) const { return text.substr(0, next_data).substr(end_data); }
};

std::vector<Stretch> find_stretches(const jinja::Text& text, std::span<const TextSource> sources);

// With `by_marks`, the answers are what the template wrote inside {% generation %}.
std::vector<bool> find_supervised(const jinja::Text& text, std::span<const TextSource> sources, const Record& record,
                                  const AnswerFrame& frame, TrainOn train_on, bool by_marks);

}  // namespace titanite
