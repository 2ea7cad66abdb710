#include "data/chat/jinja/text.h"

#include "data/chat/jinja/limits.h"

namespace titanite::jinja {

void Text::append(std::string_view bytes, Origin origin) {
    Budget::spend_bytes(bytes.size());
    if (origin != from_template || !marks_.empty()) {
        marks_.resize(size());
        marks_.resize(size() + bytes.size(), origin);
    }
    bytes_ += bytes;
}

void Text::append(const Text& other, size_t first, size_t end) {
    if (other.marks_.empty()) return append(other.bytes().substr(first, end - first));
    Budget::spend_bytes(end - first);
    marks_.resize(size());
    marks_.insert(marks_.end(), other.marks_.begin() + first, other.marks_.begin() + end);
    bytes_.append(other.bytes_, first, end - first);
}

Text Text::slice(size_t first, size_t end) const {
    Text part;
    part.append(*this, first, end);
    part.is_markup = is_markup;
    return part;
}

void Text::claim(size_t first, Origin origin) {
    Budget::spend_bytes(size() - first);
    marks_.resize(size());
    for (size_t at = first; at < size(); at++) marks_[at] |= (marks_[at] & ~generated_bit) == 0 ? origin : 0;
}

void Text::mark_generated(size_t first) {
    Budget::spend_bytes(size() - first);
    marks_.resize(size());
    for (size_t at = first; at < size(); at++) marks_[at] |= generated_bit;
}

}  // namespace titanite::jinja
