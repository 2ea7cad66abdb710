// One record of a data file, whatever its spelling there: a document, or a chat.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace titanite {

enum class Role { system, user, assistant, tool };

struct Part {
    enum class Kind { text, image };

    Kind kind = Kind::text;
    std::string text;
    fs::path image;
};

struct ToolCall {
    std::string name;
    std::string arguments;                      // as JSON
    std::optional<std::string> arguments_text;  // where the record gave them as a string
};

struct Turn {
    Role role = Role::user;
    std::vector<Part> parts;
    std::optional<std::string> reasoning;
    std::vector<ToolCall> tool_calls;
};

struct Record {
    std::optional<std::string> text;  // a document has this, and a chat has turns
    std::vector<Turn> turns;
    std::vector<std::string> tools;  // each one's description, as JSON
    int64_t bytes_read = 0;
};

const char* role_name(Role role);

// Relative image paths start from `media_folder`. An InputError gives the cause; the caller knows the place.
Record parse_record(std::string_view json, const fs::path& media_folder);

}  // namespace titanite
