// Added tokens, such as <|im_end|> and <think>: they are found in the text whole, before it is split into words.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace titanite {

struct AddedToken {
    std::string content;
    int32_t id = 0;
    bool special = false;
    bool normalized = false;   // looked for after the text is normalised, not before
    bool single_word = false;  // not found inside a word
    bool lstrip = false;       // swallows the spaces before it
    bool rstrip = false;       // swallows the spaces after it
};

class AddedTokenFinder {
public:
    // Some text, and the added token after it. The last stretch has none.
    struct Stretch {
        std::string_view text;
        std::optional<int32_t> id;
    };

    void add(const AddedToken& token);

    // The leftmost token wins, and then the longest. Those listed in `plain` stay in the text.
    std::vector<Stretch> split(std::string_view text, std::span<const int32_t> plain) const;
    const AddedToken* longest_at_front(std::string_view text) const;

private:
    struct Node {
        std::map<char, size_t> children;
        std::optional<AddedToken> token;
    };

    std::vector<Node> trie_{1};
};

}  // namespace titanite
