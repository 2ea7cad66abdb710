// A string that knows where each of its bytes came from, however a template cuts and joins it. That is how labels
// follow from a chat's turns, and how a marker that a user typed is told from one that the template wrote.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace titanite::jinja {

// The caller numbers the sources of its data, from 1.
using Origin = uint32_t;
constexpr Origin from_template = 0;

// Always UTF-8. Places count bytes.
class Text {
public:
    Text() = default;
    explicit Text(std::string_view bytes, Origin origin = from_template) { append(bytes, origin); }

    std::string_view bytes() const { return bytes_; }
    size_t size() const { return bytes_.size(); }
    Origin origin(size_t at) const { return marks_.empty() ? from_template : marks_[at] & ~generated_bit; }
    bool is_generated(size_t at) const { return !marks_.empty() && (marks_[at] & generated_bit) != 0; }

    void append(std::string_view bytes, Origin origin = from_template);
    void append(const Text& other) { append(other, 0, other.size()); }
    void append(const Text& other, size_t first, size_t end);
    Text slice(size_t first, size_t end) const;

    // These change the bytes from `first` on. `claim` takes only those that are still the template's.
    void claim(size_t first, Origin origin);
    void mark_generated(size_t first);

    bool is_markup = false;  // made by the filter `safe`, after which + escapes the other side as HTML

private:
    static constexpr uint32_t generated_bit = 1U << 31;  // written inside {% generation %}

    std::string bytes_;
    std::vector<uint32_t> marks_;  // one for each byte, or none while all are the template's
};

}  // namespace titanite::jinja
