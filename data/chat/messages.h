// A chat as the variables that its template reads, with each piece of text numbered by its source.
#pragma once

#include <array>

#include "data/chat/jinja/value.h"
#include "data/chat/record.h"

namespace titanite {

// What an Origin stands for.
struct TextSource {
    // The template writes the first two, while a loop of its is at a turn or at an image. The others are the user's.
    enum class Kind { turn, media, content, call, arguments, field, part_syntax };
    static constexpr int no_turn = -1;

    Kind kind = Kind::turn;
    int turn = no_turn;
    const Part* media = nullptr;
    std::string_view key;  // a field's
    int64_t letters = 0;   // how many of its bytes, spaces aside, the template must show for nothing to be lost

    bool is_data() const { return kind > Kind::media; }
};

// Templates differ in the shapes that they can read. A turn keeps the record's shape where its template allows.
struct Shapes {
    std::array<bool, 4> string{true, true, true, true};  // by role
    std::array<bool, 4> parts{true, true, true, true};
    bool null_content = true;
    bool arguments_as_string = true;
    bool videos = true;  // or else a video takes the place that an image would
};

// It points into the record.
class Messages {
public:
    // `defaults` is an object of more variables. The record's own go before those.
    Messages(const Record& record, const Shapes& shapes, const Json& defaults);

    jinja::Dict variables;
    std::vector<TextSource> sources{{}, {TextSource::Kind::part_syntax}};
    int64_t size = 0;  // of the chat, about in bytes

    // For each source, how many of its bytes `text` has, spaces aside.
    std::vector<int64_t> count_shown(const jinja::Text& text) const;

private:
    jinja::Origin add(TextSource source);
    jinja::Value text_value(std::string_view text, jinja::Origin origin);
    jinja::Value value_of(const Json& json, jinja::Origin origin);
    jinja::Value text_of_turn(std::string_view text, int turn);
    jinja::Value parts_of(const Turn& turn, int index, bool knows_videos);
    jinja::Value call_of(const Json& call, int turn, bool arguments_as_string);
    jinja::Value message_of(const Turn& turn, int index, const Shapes& shapes);
};

}  // namespace titanite
