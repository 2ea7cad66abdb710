// A turn's content as parts. Media are either parts already, or markers such as <image> that take the next entry of
// a list in the record.
#pragma once

#include "data/chat/record.h"

namespace titanite {

// Trainers differ in what a marker means, and where.
enum class MarkerRule {
    in_questions,     // Qwen's scripts: it counts in user and tool turns
    image_for_video,  // LLaVA-Video: likewise, but without a list of images <image> stands for a video
    everywhere,       // ms-swift
};

// Reads the turns of one record, in order.
class ContentReader {
public:
    ContentReader(const Json& record, const RecordRules& rules, MarkerRule rule);

    std::vector<Part> read(const Json& content, Role role, bool supervised);

    // After the last turn.
    bool has_unused_media() const;
    void put_unmarked_media(std::vector<Part>& question);  // a list that no marker asks for goes first
    void check_markers_match() const;
    std::string stray_marker() const { return has_media_ ? "" : stray_marker_; }

private:
    struct List {
        std::vector<const Json*> entries;
        size_t asked_for = 0;
        std::string_view marker;
    };

    void add_part(const Json& part, Role role, std::vector<Part>& parts);
    void add_string(std::string_view text, Role role, std::vector<Part>& parts);
    void add_text(std::string_view text, Role role, std::vector<Part>& parts);
    Part take_from_list(size_t kind, Json part);  // `part` may add settings, such as a rate

    const RecordRules& rules_;
    bool markers_everywhere_;
    std::vector<List> lists_;  // one for each kind of media
    bool has_media_ = false;
    std::string stray_marker_;
};

// An InputError if the object has a list of media, which only a chat's record can use.
void refuse_media_lists(const Json& object, std::string_view advice);

}  // namespace titanite
