#include "data/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <queue>

#include "core/error.h"
#include "data/files/json_text.h"
#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

// GPT-2's alphabet. Bytes that are printable in Latin-1 stand for themselves, and the rest follow on from U+0100.
constexpr std::array<int32_t, 256> alphabet = [] {
    std::array<int32_t, 256> characters{};
    int32_t next = 0x100;
    for (int32_t byte = 0; byte < 256; ++byte) {
        const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        characters[byte] = printable ? byte : next++;
    }
    return characters;
}();

uint64_t pair_of(int32_t high, int32_t low) { return static_cast<uint64_t>(high) << 32 | static_cast<uint32_t>(low); }

// A power of two, and at most half full, so that a search soon meets an empty slot.
size_t slots_for(size_t entries) { return std::bit_ceil(2 * entries + 1); }

}  // namespace

std::string spell_bytes(std::string_view bytes) {
    std::string spelling;
    for (const uint8_t byte : bytes) {
        const int32_t character = alphabet[byte];
        if (character >= 0x80) spelling += static_cast<char>(0xc0 | character >> 6);
        spelling += static_cast<char>(character >= 0x80 ? 0x80 | (character & 0x3f) : character);
    }
    return spelling;
}

// A word is a linked list, and its possible merges wait in a heap, so n bytes take n log n steps.
struct Bpe::Scratch {
    struct Symbol {
        int32_t id;  // none once it has merged into its left neighbour
        int32_t previous;
        int32_t next;
    };

    std::vector<Symbol> symbols;
    std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> candidates;  // (rank, left symbol)
};

Bpe::Bpe(std::vector<Token> vocabulary, const std::vector<Rule>& rules, const Options& options)
    : vocabulary_(std::move(vocabulary)), ignore_merges_(options.ignore_merges), fuse_unknown_(options.fuse_unknown) {
    if (vocabulary_.empty()) throw InputError("the vocabulary is empty");
    index_vocabulary();
    index_merges(rules);
    for (int byte = 0; byte < 256; ++byte) byte_ids_[byte] = find(spell_bytes(std::string(1, static_cast<char>(byte))));
    if (options.unknown) unknown_ = find(*options.unknown);
}

void Bpe::index_vocabulary() {
    by_spelling_.assign(slots_for(vocabulary_.size()), none);
    for (int32_t place = 0; place < std::ssize(vocabulary_); ++place) {
        const Token& token = vocabulary_[place];
        if (token.id >= size()) by_id_.resize(token.id + 1, none);
        by_id_[token.id] = place;
        by_spelling_[spelling_slot(token.spelling)] = place;
    }
}

void Bpe::index_merges(const std::vector<Rule>& rules) {
    const auto id_of = [&](std::string_view spelling) {
        if (const auto id = find(spelling)) return *id;
        throw InputError("a merge needs {}, which is not in the vocabulary", excerpt(spelling));
    };
    merges_.resize(slots_for(rules.size()));
    for (int32_t rank = 0; rank < std::ssize(rules); ++rank) {
        const std::string_view joined = rules[rank].joined;
        const size_t split = rules[rank].left_bytes;
        const uint64_t pair = pair_of(id_of(joined.substr(0, split)), id_of(joined.substr(split)));
        merges_[merge_slot(pair)] = {pair, rank, id_of(joined)};
    }
}

// Each gives the slot that holds the key, or else the empty one where it belongs.

size_t Bpe::spelling_slot(std::string_view spelling) const {
    for (size_t slot = std::hash<std::string_view>()(spelling);; ++slot) {
        slot &= by_spelling_.size() - 1;
        if (by_spelling_[slot] == none || vocabulary_[by_spelling_[slot]].spelling == spelling) return slot;
    }
}

size_t Bpe::merge_slot(uint64_t pair) const {
    for (size_t slot = pair * 0x9e3779b97f4a7c15 >> 36;; ++slot) {
        slot &= merges_.size() - 1;
        if (merges_[slot].rank == none || merges_[slot].pair == pair) return slot;
    }
}

std::optional<int32_t> Bpe::find(std::string_view spelling) const {
    const int32_t place = by_spelling_[spelling_slot(spelling)];
    return place == none ? std::nullopt : std::optional(vocabulary_[place].id);
}

void Bpe::start_word(std::string_view word, Scratch& scratch) const {
    auto& symbols = scratch.symbols;
    symbols.clear();
    bool after_unknown = false;
    for (const uint8_t byte : word) {
        const bool known = byte_ids_[byte].has_value();
        if (known || (unknown_ && !(after_unknown && fuse_unknown_))) {
            const auto place = static_cast<int32_t>(symbols.size());
            symbols.push_back({known ? *byte_ids_[byte] : *unknown_, place - 1, place + 1});
        }
        after_unknown = !known;
    }
    if (!symbols.empty()) symbols.back().next = none;
}

void Bpe::merge_word(Scratch& scratch) const {
    auto& symbols = scratch.symbols;
    const auto merge_at = [&](int32_t left) -> const Merge* {
        if (left == none || symbols[left].next == none) return nullptr;
        const Merge& merge = merges_[merge_slot(pair_of(symbols[left].id, symbols[symbols[left].next].id))];
        return merge.rank == none ? nullptr : &merge;
    };
    const auto propose = [&](int32_t left) {
        if (const Merge* merge = merge_at(left)) scratch.candidates.push(pair_of(merge->rank, left));
    };
    for (int32_t left = 0; left < std::ssize(symbols); ++left) propose(left);

    while (!scratch.candidates.empty()) {
        const uint64_t candidate = scratch.candidates.top();
        scratch.candidates.pop();
        const auto left = static_cast<int32_t>(candidate);
        const Merge* merge = merge_at(left);
        if (merge == nullptr || pair_of(merge->rank, left) != candidate) continue;  // a neighbour got there first
        Scratch::Symbol& symbol = symbols[left];
        symbol.id = merge->id;
        symbols[symbol.next].id = none;
        symbol.next = symbols[symbol.next].next;
        if (symbol.next != none) symbols[symbol.next].previous = left;
        propose(symbol.previous);
        propose(left);
    }
}

void Bpe::encode(std::span<const std::string_view> words, std::vector<int32_t>& ids) const {
    Scratch scratch;
    for (const std::string_view word : words) {
        if (const auto whole = ignore_merges_ ? find(spell_bytes(word)) : std::nullopt) {
            ids.push_back(*whole);
            continue;
        }
        start_word(word, scratch);
        merge_word(scratch);
        for (const Scratch::Symbol& symbol : scratch.symbols) {
            if (symbol.id != none) ids.push_back(symbol.id);
        }
    }
}

std::string Bpe::decode(int32_t id) const {
    if (id < 0 || id >= size() || by_id_[id] == none) return {};
    const std::string& spelling = vocabulary_[by_id_[id]].spelling;
    std::string bytes;
    for (std::string_view rest = spelling; !rest.empty();) {
        const int32_t character = first_character(rest);
        const auto* letter = std::find(alphabet.begin(), alphabet.end(), character);
        if (letter == alphabet.end()) return spelling;  // a token that was added as plain text
        bytes += static_cast<char>(letter - alphabet.begin());
        rest.remove_prefix(character < 0x80 ? 1 : 2);
    }
    return bytes;
}

}  // namespace titanite
