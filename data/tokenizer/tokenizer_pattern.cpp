#include "data/tokenizer/tokenizer_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <string>

#include "core/error.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

// The patterns were written for Oniguruma, whose \s is Unicode's white space. PCRE2's also takes in U+180E.
std::string spell_out_spaces(std::string_view pattern) {
    const std::string unicode_spaces = R"(\t-\r\x{85}\p{Z})";
    std::string result;
    bool in_class = false;
    for (size_t at = 0; at < pattern.size();) {
        const std::string_view item = pattern.substr(at, pattern[at] == '\\' ? 2 : 1);
        at += item.size();
        if (item == "[" || item == "]") in_class = item == "[";
        if (item == "\\s") {
            result += in_class ? unicode_spaces : "[" + unicode_spaces + "]";
        } else if (item == "\\S" && !in_class) {
            result += "[^" + unicode_spaces + "]";
        } else {
            result += item;
        }
    }
    return result;
}

std::string describe(int error) {
    std::array<PCRE2_UCHAR, 200> message{};
    pcre2_get_error_message(error, message.data(), message.size());
    return reinterpret_cast<const char*>(message.data());
}

PCRE2_SPTR as_subject(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

WordPattern::WordPattern(std::string_view pattern) {
    const std::string source = spell_out_spaces(pattern);
    int error = 0;
    size_t offset = 0;
    code_.reset(pcre2_compile(as_subject(source), source.size(), PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr),
                pcre2_code_free);
    if (!code_) throw InputError("the pattern {} cannot be used: {}", excerpt(pattern), describe(error));
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where the system forbids this, matching is only slower
}

std::vector<std::string_view> WordPattern::split(const std::vector<std::string_view>& pieces) const {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                    pcre2_match_data_free);
    const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
        pcre2_match_context_create(nullptr), pcre2_match_context_free);
    pcre2_set_match_limit(context.get(), UINT32_MAX);  // backing out of a long run of spaces takes a step for each
    const size_t* bounds = pcre2_get_ovector_pointer(match.get());

    std::vector<std::string_view> words;
    for (const std::string_view piece : pieces) {
        size_t done = 0;
        while (done < piece.size()) {
            const int result = pcre2_match(code_.get(), as_subject(piece), piece.size(), done,
                                           PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), context.get());
            if (result == PCRE2_ERROR_NOMATCH) break;
            if (result < 0) throw InputError("the tokenizer's pattern fails on this text: {}", describe(result));
            if (bounds[0] > done) words.push_back(piece.substr(done, bounds[0] - done));
            words.push_back(piece.substr(bounds[0], bounds[1] - bounds[0]));
            done = bounds[1];
        }
        if (done < piece.size()) words.push_back(piece.substr(done));
    }
    return words;
}

}  // namespace titanite
