// How a model writes a chat. Templates are programs in Jinja, which titanite does not run: it recognises the few
// ways in which the templates of Qwen, Llama 3 and their kin differ, and chat.h renders by those.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"
#include "data/setup_error.h"

namespace titanite {

// No chat can be rendered for this model, so skipping the sample would not help.
class ChatFormatError : public SetupError {
public:
    using SetupError::SetupError;
};

struct ChatFormat {
    enum class Markers { chatml, llama };
    enum class Images { none, in_user_turns, in_all_turns };  // a tool's result is a user turn
    enum class Tools { none, qwen2, qwen3 };  // Qwen2.5 quotes arguments that are a string already; Qwen3 does not

    Markers markers = Markers::chatml;
    Images images = Images::none;
    Tools tools = Tools::none;
    bool bos = false;                  // the chat opens with the tokenizer's bos_token
    bool trims = false;                // spaces round a turn's content go
    bool drops_later_system = false;   // a system turn counts only at the start
    bool thinks = false;               // answers after the last question have a think block; earlier ones lose theirs
    bool prompt_opens_think = false;   // the model's answer starts inside a think block
    bool always_opens_answer = false;  // even a finished chat ends with the header of another answer
    std::optional<std::string> default_system;  // for a chat that has no system turn
    std::string system_preamble;                // opens the system turn

    bool operator==(const ChatFormat&) const = default;
};

std::vector<std::string> chat_format_names();
ChatFormat named_chat_format(std::string_view name);

// The checkpoint's template, if it has one. A vision model's belongs to its processor, which looks in other files.
std::optional<std::string> read_chat_template(const fs::path& model_folder, bool vision);

// A template that renders anything else is a ChatFormatError.
ChatFormat recognise_chat_format(std::string_view chat_template, std::string_view eos_token);

}  // namespace titanite
