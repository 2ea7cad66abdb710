#include "data/tokenizer/tokenizer.h"

#include <algorithm>

#include "data/tokenizer/tokenizer_files.h"
#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

// `text` is normalised, and has no added tokens.
void encode_words(const TokenizerParts& parts, std::string_view text, std::vector<int32_t>& ids) {
    if (text.empty()) return;
    std::vector<std::string_view> words{text};
    for (const WordPattern& pattern : parts.steps.patterns) words = pattern.split(words);
    std::vector<std::string> spaced;
    if (parts.steps.prefix_space) {
        for (const std::string_view word : words) spaced.push_back(std::string(word[0] == ' ' ? "" : " ").append(word));
        words.assign(spaced.begin(), spaced.end());
    }
    if (parts.steps.last_pattern) words = parts.steps.last_pattern->split(words);
    parts.bpe.encode(words, ids);
}

const AddedToken* added_token(const TokenizerParts& parts, int32_t id) {
    const auto found = parts.added.find(id);
    return found == parts.added.end() ? nullptr : &found->second;
}

}  // namespace

Tokenizer::Tokenizer(const fs::path& model_folder)
    : parts_(std::make_shared<TokenizerParts>(read_tokenizer(model_folder))) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, std::span<const int32_t> plain) const {
    check_utf8(text);
    std::vector<int32_t> ids;
    for (const AddedTokenFinder::Stretch& raw : parts_->before_normalising.split(text, plain)) {
        const std::string normal = parts_->steps.nfc ? to_nfc(raw.text) : std::string(raw.text);
        for (const AddedTokenFinder::Stretch& stretch : parts_->after_normalising.split(normal, plain)) {
            encode_words(*parts_, stretch.text, ids);
            if (stretch.id) ids.push_back(*stretch.id);
        }
        if (raw.id) ids.push_back(*raw.id);
    }
    return ids;
}

const std::vector<int32_t>& Tokenizer::before_document() const { return parts_->before_document; }
const std::vector<int32_t>& Tokenizer::after_document() const { return parts_->after_document; }

std::string_view Tokenizer::between(int32_t before, std::string_view text, int32_t after) const {
    const AddedToken* left = added_token(*parts_, before);
    const AddedToken* right = added_token(*parts_, after);
    if (left != nullptr && left->rstrip) text = strip_front(text, is_space);
    if (right != nullptr && right->lstrip) text = strip_back(text, is_space);
    return text;
}

bool Tokenizer::covers(std::string_view text) const {
    return std::all_of(text.begin(), text.end(), [&](char byte) { return parts_->bpe.covers(byte); });
}

std::string Tokenizer::decode(int32_t id) const {
    const AddedToken* token = added_token(*parts_, id);
    return token != nullptr ? token->content : parts_->bpe.decode(id);
}

std::optional<int32_t> Tokenizer::added_token_at(std::string_view text) const {
    const AddedToken* token = parts_->before_normalising.longest_at_front(text);
    if (token == nullptr) token = parts_->after_normalising.longest_at_front(text);
    return token != nullptr ? std::optional(token->id) : std::nullopt;
}

bool Tokenizer::is_special(int32_t id) const {
    const AddedToken* token = added_token(*parts_, id);
    return token != nullptr && token->special;
}

std::optional<int32_t> Tokenizer::find(std::string_view token) const { return parts_->find(token); }
int64_t Tokenizer::size() const { return parts_->size(); }
std::optional<int32_t> Tokenizer::eos() const { return parts_->eos; }
std::optional<int32_t> Tokenizer::bos() const { return parts_->bos; }
const std::map<std::string, int32_t>& Tokenizer::named_tokens() const { return parts_->named; }
const std::vector<int32_t>& Tokenizer::split_tokens() const { return parts_->split; }

}  // namespace titanite
