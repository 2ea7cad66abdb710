#include "data/tokenizer/tokenizer_added.h"

#include <algorithm>

#include "data/tokenizer/unicode.h"

namespace titanite {

void AddedTokenFinder::add(const AddedToken& token) {
    size_t node = 0;
    for (const char byte : token.content) {
        node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
        if (node == trie_.size()) trie_.emplace_back();
    }
    trie_[node].token = token;
}

const AddedToken* AddedTokenFinder::longest_at_front(std::string_view text) const {
    const AddedToken* longest = nullptr;
    const Node* node = trie_.data();
    for (const char byte : text) {
        const auto child = node->children.find(byte);
        if (child == node->children.end()) break;
        node = &trie_[child->second];
        if (node->token) longest = &*node->token;
    }
    return longest;
}

std::vector<AddedTokenFinder::Stretch> AddedTokenFinder::split(std::string_view text,
                                                               std::span<const int32_t> plain) const {
    std::vector<Stretch> stretches;
    size_t done = 0;
    for (size_t at = 0; at < text.size();) {
        const size_t start = at;
        const AddedToken* token = longest_at_front(text.substr(start));
        at += token != nullptr ? token->content.size() : 1;
        if (token == nullptr || std::find(plain.begin(), plain.end(), token->id) != plain.end()) continue;

        const std::string_view before = text.substr(done, start - done);
        const std::string_view after = text.substr(at);
        if (token->single_word &&
            (is_word_character(last_character(text.substr(0, start))) || is_word_character(first_character(after)))) {
            continue;
        }
        stretches.push_back({token->lstrip ? strip_back(before, is_space) : before, token->id});
        if (token->rstrip) at = text.size() - strip_front(after, is_space).size();
        done = at;
    }
    stretches.push_back({text.substr(done), std::nullopt});
    return stretches;
}

}  // namespace titanite
