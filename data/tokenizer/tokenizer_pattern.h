// The pre-tokenizer: a regular expression, which splits text into the words that are merged one by one.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace titanite {

class WordPattern {
public:
    explicit WordPattern(std::string_view pattern);

    // Splits each of the pieces, which are UTF-8. Every match is a word, and so is the text between two matches.
    std::vector<std::string_view> split(const std::vector<std::string_view>& pieces) const;

private:
    std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace titanite
