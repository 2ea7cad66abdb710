// Learns a template's habits by giving it a few small chats: the shapes of content that it reads, and what it writes
// round an answer.
#pragma once

#include "data/chat/jinja/template.h"
#include "data/chat/labels.h"
#include "data/tokenizer/tokenizer.h"

namespace titanite {

struct TemplateHabits {
    Shapes shapes;
    AnswerFrame frame;
    std::vector<int32_t> markers;  // the tokens that it puts between turns
};

// An InputError if it cannot write a plain chat.
TemplateHabits probe_template(const jinja::Template& program, const Json& variables, const Tokenizer& tokenizer);

// One run of a template, within a budget that grows with the chat.
jinja::Text run_template(const jinja::Template& program, Messages& messages, bool add_generation_prompt);

}  // namespace titanite
