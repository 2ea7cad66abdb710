// Where a chat template comes from: a model's folder, a file, or one of the names that --chat-format takes.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"
#include "data/tokenizer/tokenizer.h"

namespace titanite {

struct TemplateSource {
    std::string text;  // in Jinja
    std::string name;  // for errors
};

std::vector<std::string> chat_format_names();

// An InputError if the tokenizer lacks the format's markers.
TemplateSource named_chat_format(std::string_view name, const Tokenizer& tokenizer);

TemplateSource read_template_file(const fs::path& file);

// The checkpoint's template, if it has one. A vision model's belongs to its processor, which looks in other files.
// Some checkpoints have a second, named "tool_use".
std::optional<TemplateSource> read_chat_template(const fs::path& model_folder, bool vision,
                                                 const std::string& name = "default");

}  // namespace titanite
