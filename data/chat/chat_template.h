// A chat format written out in Jinja, to be saved with a model that was trained with --chat-format.
#pragma once

#include "data/chat/chat_format.h"

namespace titanite {

// In transformers it gives the text that render_chat() does. `format` must be one of the named ones.
std::string chat_template_for(const ChatFormat& format);

}  // namespace titanite
