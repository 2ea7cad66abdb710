// One record of a data file, whatever its spelling there: a document, a chat, a prompt with its completion, or tokens.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "data/features.h"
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

struct Turn {
    enum class Content { string, parts, null, absent };  // as it was written. Only calls go without

    Role role = Role::user;
    std::vector<Part> parts;
    Content content = Content::string;
    bool supervised = true;  // unless the record says otherwise
    Json fields;             // its other keys, such as reasoning_content and tool_calls, for the template
};

struct Record {
    // A document. A large text file may come in pieces, of which only the first starts it and only the last ends it.
    std::optional<std::string> text;
    bool starts_document = true;
    bool ends_document = true;

    // Two texts, which are joined without a template.
    std::string prompt;
    std::optional<std::string> completion;

    // A chat.
    std::vector<Turn> turns;
    size_t prompt_turns = 0;   // those before a completion
    Json tools;                // their descriptions, or null
    Json variables;            // for the template, or null
    std::string stray_marker;  // the error for a model that sees images; to others, <image> is only text

    // A stretch of token shards, or of documents that have been joined.
    std::vector<int32_t> tokens;
    std::vector<std::string> warnings;  // from tokenizing those

    // A pair of preferences is a chat or a completion, with the same again for its rejected answer.
    std::shared_ptr<const Record> rejected;

    // A recommender's sample.
    Features features;

    int64_t bytes_read = 0;
};

const char* role_name(Role role);

// To learn its tokens, to learn its preference, or to answer it. A question may come with an answer, or with a pair.
enum class RecordUse { tokens, preference, question };

struct FeatureRules;

// What the flags and the model say of how records are read.
struct RecordRules {
    std::vector<fs::path> media_roots;
    std::vector<std::pair<std::string, std::string>> columns;  // each key, and the column that it is read from
    bool sees_images = false;                                  // to other models, <img> is only text
    RecordUse use = RecordUse::tokens;
    std::shared_ptr<FeatureRules> features;  // for a recommender, whose records have nothing else
};

// Gives the record's columns their keys' names.
void rename_columns(Json& record, const RecordRules& rules);

// After that. An InputError gives the cause; the caller knows the place.
Record read_record(Json object, const RecordRules& rules);

// Whether `read_record` does anything with this key.
bool is_record_key(std::string_view key);

}  // namespace titanite
