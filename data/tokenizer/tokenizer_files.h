// Reads a tokenizer's files as transformers does, and refuses the kinds that are not byte-level BPE.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/files.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/tokenizer_added.h"
#include "data/tokenizer/tokenizer_pattern.h"

namespace titanite {

// What happens to the text between added tokens, in this order.
struct TextSteps {
    bool nfc = false;
    std::vector<WordPattern> patterns;
    bool prefix_space = false;  // each piece so far is made to start with a space
    std::optional<WordPattern> last_pattern;
};

struct TokenizerParts {
    Bpe bpe;
    TextSteps steps;

    std::map<int32_t, AddedToken> added;
    std::map<std::string, int32_t, std::less<>> added_ids;
    AddedTokenFinder before_normalising;
    AddedTokenFinder after_normalising;

    std::vector<int32_t> before_document;
    std::vector<int32_t> after_document;
    std::optional<int32_t> bos;
    std::optional<int32_t> eos;
    std::map<std::string, int32_t> named;
    std::vector<int32_t> split;

    std::optional<int32_t> find(std::string_view token) const;
    int64_t size() const;
};

TokenizerParts read_tokenizer(const fs::path& model_folder);

}  // namespace titanite
