// Tokenizers: reading their files, encoding and decoding.
#include "data/tokenizer/tokenizer.h"

#include "core/json.h"
#include "data/tokenizer/byte_tokenizer.h"
#include "tests/support/scratch.h"

namespace titanite::test {
namespace {

using Pieces = std::vector<std::string>;

// The byte tokenizer with a few merges, and then the two merge patches.
struct Files : Scratch {
    explicit Files(const std::string& tokenizer_patch = "{}", const std::string& config_patch = "{}") {
        write_byte_tokenizer(path());
        patch("tokenizer.json", R"({"model": {
            "vocab": {"bc": 256, "ab": 257, "aa": 258, "aaaa": 259, "Ġa": 260, "ĠĠ": 261, "12": 262, "cab": 263},
            "merges": ["b c", ["a", "b"], "a a", "aa aa", "Ġ a", "Ġ Ġ", "1 2"]}})");
        patch("tokenizer.json", tokenizer_patch);
        patch("tokenizer_config.json", config_patch);
    }

    void patch(const std::string& name, const std::string& changes) const {
        Json document = read_json(path() / name);
        document.merge_patch(Json::parse(changes));
        write_json(path() / name, document);
    }

    Pieces pieces(std::string_view text) const {
        const Tokenizer tokenizer(path());
        Pieces result;
        for (const int32_t id : tokenizer.encode(text)) result.push_back(tokenizer.decode(id));
        return result;
    }

    std::string error() const {
        return input_error([&] { Tokenizer{path()}; });
    }
};

constexpr const char* digits_then_words = R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]}})";

}  // namespace

TEST_CASE("tokenizer: the earliest merge goes first, and then the leftmost") {
    const Files files;
    CHECK(files.pieces("abc") == Pieces{"a", "bc"});
    CHECK(files.pieces("aaa") == Pieces{"aa", "a"});
    CHECK(files.pieces("aaaaab") == Pieces{"aaaa", "ab"});
    CHECK(files.pieces("cab") == Pieces{"c", "ab"});
    CHECK(Files(R"({"model": {"ignore_merges": true}})").pieces("cab") == Pieces{"cab"});
    CHECK(files.pieces("").empty());
}

TEST_CASE("tokenizer: words are split as the file says, unless transformers' class overrides it") {
    CHECK(Files(digits_then_words).pieces("c  12") == Pieces{"c", "  ", "1", "2"});
    CHECK(Files(digits_then_words, R"({"tokenizer_class": "GPT2Tokenizer"})").pieces("c  12") ==
          Pieces{"c", " ", " ", "12"});
    CHECK(Files("{}", R"({"tokenizer_class": "Qwen2Tokenizer"})").pieces("c  a12") == Pieces{"c", " ", " a", "1", "2"});
    CHECK(Files(R"({"pre_tokenizer": {"add_prefix_space": true}})").pieces("a<|im_end|> a") ==
          Pieces{" a", "<|im_end|>", " a"});
    // Qwen3.5 keeps a combining mark, whose bytes here are Ì and ģ, with the letter before it.
    const char* accented = R"({"model": {"vocab": {"qÌ": 264}, "merges": ["q Ì"]}})";
    CHECK(Files(accented, R"({"tokenizer_class": "Qwen3_5Tokenizer"})").pieces("q\u0301").size() == 2);
    CHECK(Files(accented, R"({"tokenizer_class": "Qwen2Tokenizer"})").pieces("q\u0301").size() == 3);
    // U+180E is not white space, so it takes the space before it.
    CHECK(Files(digits_then_words).pieces("  \u180e").size() == 5);
}

TEST_CASE("tokenizer: NFC composes, sorts accents, and loses nothing") {
    const Tokenizer tokenizer(fixture("qwen3/model"));
    const auto round_trip = [&](std::string_view text) {
        std::string result;
        for (const int32_t id : tokenizer.encode(text)) result += tokenizer.decode(id);
        return result;
    };
    CHECK(round_trip("e\u0301 \u212b") == "\u00e9 \u00c5");
    CHECK(round_trip("q\u0307\u0323") == "q\u0323\u0307");
    CHECK(round_trip("\u1100\u1161\u11a8 \uac00\u11a7") == "\uac01 \uac00\u11a7");
    CHECK(round_trip(std::string("\0\u0301", 3)) == std::string("\0\u0301", 3));
    check_mentions(input_error([&] { tokenizer.encode("caf\xe9"); }), {"byte 4", "UTF-8"});
}

TEST_CASE("tokenizer: added tokens obey their flags") {
    const Files files(R"({"normalizer": {"type": "NFC"}, "added_tokens": [
        {"content": "<l>", "lstrip": true}, {"content": "<r>", "rstrip": true}, {"content": "<r"},
        {"content": "xy", "single_word": true}, {"content": "\u00e9!", "normalized": true},
        {"content": "\u00e8!", "normalized": false}]})");
    CHECK(files.pieces("x \n<l> <r>\t x<r") == Pieces{"x", "<l>", " ", "<r>", "x", "<r"});
    CHECK(files.pieces("xy.xyz") == Pieces{"xy", ".", "x", "y", "z"});
    CHECK(files.pieces("e\u0301!") == Pieces{"\u00e9!"});
    CHECK(files.pieces("e\u0300!").size() == 3);

    const Tokenizer tokenizer(files.path());
    const int32_t left = *tokenizer.find("<l>");
    CHECK(tokenizer.between(*tokenizer.find("<r>"), " x ", left) == "x");
    CHECK(tokenizer.encode("<l>", std::vector{left}) == std::vector<int32_t>{'<', 'l', '>'});
}

TEST_CASE("tokenizer: tokenizer_config.json adds tokens too") {
    const Files files("{}", R"({"added_tokens_decoder": {"271": {"content": "<think>"}},
                               "bos_token": {"content": "<s>"}, "additional_special_tokens": ["<x>"]})");
    const Tokenizer tokenizer(files.path());
    CHECK(tokenizer.encode("<think><s><x>") == std::vector{271, 272, 273});
    CHECK(tokenizer.size() == 274);
    CHECK(tokenizer.bos() == 272);
    CHECK(tokenizer.eos() == tokenizer.find("<|im_end|>"));
    CHECK(!tokenizer.is_special(271));
    CHECK(tokenizer.is_special(273));
    CHECK(tokenizer.decode(274).empty());
}

TEST_CASE("tokenizer: a byte without a token is skipped, or becomes the unknown token") {
    const Files files(R"({"model": {"vocab": {"z": null}}})");
    CHECK(files.pieces("azzb") == Pieces{"ab"});
    CHECK(!Tokenizer(files.path()).covers("az"));
    files.patch("tokenizer.json", R"({"model": {"unk_token": "?"}})");
    CHECK(files.pieces("azzb") == Pieces{"a", "?", "?", "b"});
    files.patch("tokenizer.json", R"({"model": {"fuse_unk": true}})");
    CHECK(files.pieces("azzb") == Pieces{"a", "?", "b"});
}

TEST_CASE("tokenizer: enormous words and runs") {
    const Tokenizer tokenizer(Files("{}", R"({"tokenizer_class": "Qwen2Tokenizer"})").path());
    CHECK(tokenizer.encode(std::string(400'000, 'a')) == std::vector<int32_t>(100'000, 259));
    CHECK(tokenizer.encode(std::string(400'000, ' ')) == std::vector<int32_t>(200'000, 261));
    std::string accents = "q";
    for (int count = 0; count < 100'000; ++count) accents += "\u0301\u0316";
    CHECK(tokenizer.encode(accents).size() == accents.size());
}

TEST_CASE("tokenizer: other kinds and broken files are refused by name") {
    const auto refused = [](const std::string& patch, std::initializer_list<std::string> parts) {
        const std::string error = Files(patch).error();
        check_mentions(error, {"tokenizer.json"});
        check_mentions(error, parts);
    };
    refused(R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", {"model.type", "Unigram", "SentencePiece"});
    refused(R"({"model": {"byte_fallback": true}})", {"byte_fallback"});
    refused(R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}})", {"NFKC"});
    refused(R"({"pre_tokenizer": {"type": "Metaspace"}})", {"Metaspace"});
    refused(R"({"pre_tokenizer": null})", {"pre_tokenizer"});
    refused(R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "("}}})", {"pattern"});
    refused(R"({"post_processor": {"type": "BertProcessing"}})", {"BertProcessing"});
    refused(R"({"model": {"merges": ["x y"]}})", {"\"xy\"", "not in the vocabulary"});
    refused(R"({"model": {"merges": ["a b", ["a"]]}})", {"merge 2"});
    refused(R"({"model": {"vocab": {"a": -1}}})", {"the id of \"a\""});

    const Files files;
    files.write("tokenizer.json", read_file(files / "tokenizer.json").substr(0, 3000));
    check_mentions(files.error(), {"tokenizer.json", "not valid JSON"});
    files.write("tokenizer.json", std::string(100'000, '['));
    check_mentions(files.error(), {"nested"});
    fs::remove(files / "tokenizer.json");
    check_mentions(files.error(), {"tokenizer.json is missing"});
}

TEST_CASE("tokenizer: the byte tokenizer gives each byte its own value") {
    const Scratch scratch;
    write_byte_tokenizer(scratch.path());
    const Tokenizer tokenizer(scratch.path());
    CHECK(tokenizer.encode("a \n\u00e9<|im_end|>") == std::vector<int32_t>{'a', ' ', '\n', 0xc3, 0xa9, 258});
    CHECK(tokenizer.eos() == 258);
    CHECK(tokenizer.size() == 263);
    for (int32_t id = 0; id < 256; ++id) CHECK(tokenizer.decode(id) == std::string(1, static_cast<char>(id)));
}

}  // namespace titanite::test
