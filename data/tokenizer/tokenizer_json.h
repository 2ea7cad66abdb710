// Parses tokenizer.json. Its vocabulary and merges go straight into lists, since building and freeing a JSON tree of
// half a million values would take longer than everything else that the program does to start.
#pragma once

#include <string_view>
#include <vector>

#include "core/json.h"
#include "data/tokenizer/bpe.h"

namespace titanite {

struct TokenizerJson {
    std::vector<Bpe::Token> vocabulary;
    std::vector<Bpe::Rule> merges;
    Json rest = Json::object();
};

// An InputError gives the cause, but not the file.
TokenizerJson parse_tokenizer_json(std::string_view text);

}  // namespace titanite
