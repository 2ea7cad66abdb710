// Byte-pair encoding: a word starts as one token a byte, and neighbours merge in the order that they were learnt.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace titanite {

// Vocabularies spell each byte as a printable character: a space is "Ġ".
std::string spell_bytes(std::string_view bytes);

class Bpe {
public:
    struct Token {
        std::string spelling;
        int32_t id;
    };
    struct Rule {
        std::string joined;
        size_t left_bytes;
    };
    struct Options {
        bool ignore_merges = false;          // a word that is in the vocabulary is one token, whatever the merges make
        std::optional<std::string> unknown;  // stands for a byte that has no token; without it the byte is skipped
        bool fuse_unknown = false;           // a run of such bytes gets only one
    };

    // Earlier rules go first.
    Bpe(std::vector<Token> vocabulary, const std::vector<Rule>& rules, const Options& options);

    void encode(std::span<const std::string_view> words, std::vector<int32_t>& ids) const;
    std::string decode(int32_t id) const;
    std::optional<int32_t> find(std::string_view spelling) const;
    bool covers(uint8_t byte) const { return byte_ids_[byte] || unknown_; }
    int64_t size() const { return std::ssize(by_id_); }

private:
    static constexpr int32_t none = -1;
    struct Merge {
        uint64_t pair = 0;  // the two ids
        int32_t rank = none;
        int32_t id = none;
    };
    struct Scratch;

    void index_vocabulary();
    void index_merges(const std::vector<Rule>& rules);
    size_t spelling_slot(std::string_view spelling) const;
    size_t merge_slot(uint64_t pair) const;
    void start_word(std::string_view word, Scratch& scratch) const;
    void merge_word(Scratch& scratch) const;

    std::vector<Token> vocabulary_;
    std::vector<int32_t> by_id_;  // places in the vocabulary
    // Two flat hash tables, which fill and search several times faster than std::unordered_map.
    std::vector<int32_t> by_spelling_;
    std::vector<Merge> merges_;
    std::array<std::optional<int32_t>, 256> byte_ids_;
    bool ignore_merges_;
    std::optional<int32_t> unknown_;
    bool fuse_unknown_;
};

}  // namespace titanite
