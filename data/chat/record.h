// One record of a data file, whatever its spelling there: a document, a chat, or tokens.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/media/media.h"

namespace titanite {

enum class Role { system, user, assistant, tool };

struct Part {
    enum class Kind { text, image, video };

    Kind kind = Kind::text;
    std::string text;
    Media image;
    std::shared_ptr<const VideoSource> video;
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
    // A document. A large text file may come in pieces, of which only the first starts it and only the last ends it.
    std::optional<std::string> text;
    bool starts_document = true;
    bool ends_document = true;

    // A chat.
    std::vector<Turn> turns;
    std::vector<std::string> tools;  // each one's description, as JSON
    std::string stray_marker;        // the error for a model that sees images; to others, <image> is only text

    // A stretch of token shards, or of documents that have been joined.
    std::vector<int32_t> tokens;
    std::vector<std::string> warnings;  // from tokenizing those

    int64_t bytes_read = 0;
};

const char* role_name(Role role);

// Relative media paths start from `media_folder`. An InputError gives the cause; the caller knows the place.
// `first_line` is the record's in its file, by which a record of many lines can name the broken one.
Record parse_record(std::string_view json, const fs::path& media_folder, int64_t first_line = 1);

}  // namespace titanite
