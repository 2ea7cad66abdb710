// Text to token ids and back, for the byte-level BPE tokenizers of Qwen, Llama 3 and GPT-2.
// Encoding cuts out the added tokens, normalises the rest, splits it into words, and merges each word's bytes.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace titanite {

struct TokenizerParts;

// Threads can share one.
class Tokenizer {
public:
    Tokenizer() = default;  // none, for a model that reads no text

    // Reads tokenizer.json and tokenizer_config.json.
    explicit Tokenizer(const fs::path& model_folder);

    // The added tokens listed in `plain` are spelt out like any other text. Text that is not UTF-8 is an InputError.
    std::vector<int32_t> encode(std::string_view text, std::span<const int32_t> plain = {}) const;

    // What the tokenizer wants round a document, such as Llama's <|begin_of_text|>. `encode` does not add them.
    const std::vector<int32_t>& before_document() const;
    const std::vector<int32_t>& after_document() const;

    // What is left of `text` between two tokens: an added token may swallow the spaces beside it.
    std::string_view between(int32_t before, std::string_view text, int32_t after) const;

    // Whether every byte has a token. Encoding skips the others.
    bool covers(std::string_view text) const;

    // Raw bytes, which may be part of a character. Empty for the embedding's spare rows.
    std::string decode(int32_t id) const;

    std::optional<int32_t> find(std::string_view token) const;
    std::optional<int32_t> added_token_at(std::string_view text) const;  // the longest that it starts with
    bool is_special(int32_t id) const;
    int64_t size() const;  // the highest id + 1
    std::optional<int32_t> eos() const;
    std::optional<int32_t> bos() const;
    const std::map<std::string, int32_t>& named_tokens() const;  // bos_token, eos_token, pad_token and so on

    // With split_special_tokens in its config, all the special ones. Pass them to `encode` as `plain`.
    const std::vector<int32_t>& split_tokens() const;

private:
    std::shared_ptr<const TokenizerParts> parts_;
};

}  // namespace titanite
