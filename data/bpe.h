// Byte-pair encoding: a word starts as one token a byte, and neighbours merge in the order that they were learnt.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace titanite {

// Vocabularies spell each byte as a printable character: a space is "Ġ".
std::string spell_bytes(std::string_view bytes);

class Bpe {
public:
    struct Options {
        bool ignore_merges = false;          // a word that is in the vocabulary is one token, whatever the merges make
        std::optional<std::string> unknown;  // stands for a byte that has no token; without it the byte is skipped
        bool fuse_unknown = false;           // a run of such bytes gets only one
    };

    Bpe(std::unordered_map<std::string, int32_t> vocabulary, const Options& options);

    // Earlier merges go first.
    void add_merge(const std::string& left, const std::string& right);

    void encode(std::span<const std::string_view> words, std::vector<int32_t>& ids) const;
    std::string decode(int32_t id) const;
    std::optional<int32_t> find(const std::string& spelling) const;
    bool covers(uint8_t byte) const { return byte_ids_[byte] || unknown_; }
    int64_t size() const { return std::ssize(spellings_); }

private:
    struct Merge {
        int32_t rank;
        int32_t id;
    };
    struct Scratch;

    const Merge* merge_of(int32_t left, int32_t right) const;
    void start_word(std::string_view word, Scratch& scratch) const;
    void merge_word(Scratch& scratch) const;

    std::unordered_map<std::string, int32_t> ids_;
    std::vector<std::string> spellings_;
    std::unordered_map<uint64_t, Merge> merges_;  // by the pair's ids
    int32_t next_rank_ = 0;
    std::array<std::optional<int32_t>, 256> byte_ids_;
    bool ignore_merges_;
    std::optional<int32_t> unknown_;
    bool fuse_unknown_;
};

}  // namespace titanite
