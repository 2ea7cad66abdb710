#include "data/bpe.h"

#include <algorithm>
#include <queue>

#include "core/error.h"
#include "data/json_text.h"
#include "data/unicode.h"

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
    static constexpr int32_t none = -1;
    struct Symbol {
        int32_t id;  // none once it has merged into its left neighbour
        int32_t previous;
        int32_t next;
    };

    std::vector<Symbol> symbols;
    std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> candidates;  // (rank, left symbol)
};

Bpe::Bpe(std::unordered_map<std::string, int32_t> vocabulary, const Options& options)
    : ids_(std::move(vocabulary)), ignore_merges_(options.ignore_merges), fuse_unknown_(options.fuse_unknown) {
    int32_t highest = -1;
    for (const auto& entry : ids_) highest = std::max(highest, entry.second);
    spellings_.resize(highest + 1);
    for (const auto& entry : ids_) spellings_[entry.second] = entry.first;
    for (int byte = 0; byte < 256; ++byte) byte_ids_[byte] = find(spell_bytes(std::string(1, static_cast<char>(byte))));
    if (options.unknown) unknown_ = find(*options.unknown);
    merges_.reserve(2 * ids_.size());
}

void Bpe::add_merge(const std::string& left, const std::string& right) {
    const auto id_of = [&](const std::string& spelling) {
        if (const auto id = find(spelling)) return *id;
        throw InputError("a merge needs {}, which is not in the vocabulary", excerpt(spelling));
    };
    merges_[pair_of(id_of(left), id_of(right))] = {next_rank_++, id_of(left + right)};
}

std::optional<int32_t> Bpe::find(const std::string& spelling) const {
    const auto found = ids_.find(spelling);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

const Bpe::Merge* Bpe::merge_of(int32_t left, int32_t right) const {
    const auto found = merges_.find(pair_of(left, right));
    return found == merges_.end() ? nullptr : &found->second;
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
    if (!symbols.empty()) symbols.back().next = Scratch::none;
}

void Bpe::merge_word(Scratch& scratch) const {
    auto& symbols = scratch.symbols;
    const auto merge_at = [&](int32_t left) -> const Merge* {
        if (left == Scratch::none || symbols[left].next == Scratch::none) return nullptr;
        return merge_of(symbols[left].id, symbols[symbols[left].next].id);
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
        symbols[symbol.next].id = Scratch::none;
        symbol.next = symbols[symbol.next].next;
        if (symbol.next != Scratch::none) symbols[symbol.next].previous = left;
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
            if (symbol.id != Scratch::none) ids.push_back(symbol.id);
        }
    }
}

std::string Bpe::decode(int32_t id) const {
    if (id < 0 || id >= size()) return {};
    std::string bytes;
    for (std::string_view rest = spellings_[id]; !rest.empty();) {
        const int32_t character = first_character(rest);
        const auto* letter = std::find(alphabet.begin(), alphabet.end(), character);
        if (letter == alphabet.end()) return spellings_[id];  // a token that was added as plain text
        bytes += static_cast<char>(letter - alphabet.begin());
        rest.remove_prefix(character < 0x80 ? 1 : 2);
    }
    return bytes;
}

}  // namespace titanite
