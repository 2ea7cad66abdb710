// A record as something to answer: its last question, and the answer that it came with.
#pragma once

#include "data/chat/encoder.h"

namespace titanite {

struct Question {
    Sample prompt;
    std::optional<std::string> reference;
};

// Gives a record that has only a question the form of one with an empty answer.
void complete_question(Json& object);

// `manner` is a prompt without content. Its system turn goes to the chats that have none.
Question ask(Record record, Encoder::Prompt manner, const Encoder& encoder);

// Blanks at either end do not count, and nor does a think block.
bool is_same_answer(std::string_view first, std::string_view second);

}  // namespace titanite
