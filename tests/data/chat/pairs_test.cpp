// Pairs of preferences in each spelling, as `inspect` shows them.
#include <fmt/format.h>

#include "tests/support/program.h"

namespace titanite::test {
namespace {

// Q, GOOD and BAD stand for turns, and their lower-case forms for ShareGPT's.
std::string spelt_out(std::string text) {
    for (const auto& [word, turn] :
         std::map<std::string, std::string>{{"$Q", R"({"role": "user", "content": "Which?"})"},
                                            {"$GOOD", R"({"role": "assistant", "content": "this one"})"},
                                            {"$BAD", R"({"role": "assistant", "content": "that"})"},
                                            {"$q", R"({"from": "human", "value": "Which?"})"},
                                            {"$good", R"({"from": "gpt", "value": "this one"})"},
                                            {"$bad", R"({"from": "gpt", "value": "that"})"}}) {
        for (size_t at = text.find(word); at != text.npos; at = text.find(word)) text.replace(at, word.size(), turn);
    }
    return text;
}

struct PairFile {
    Scratch scratch;

    Words inspect(const Words& lines, const std::string& flags = "--loss dpo") const {
        const fs::path data = scratch.write("pairs.jsonl", spelt_out(fmt::format("{}\n", fmt::join(lines, "\n"))));
        return Words{"inspect", "--model",      fixture("vl-dense/model"), "--data",
                     data,      "--media-root", fixture("vl-dense/images")} +
               words_of(flags);
    }
    std::vector<Json> read(const Words& lines, const std::string& flags = "--loss dpo") const {
        return succeed(inspect(lines, flags + " --json")).json_lines();
    }

    // The pairs' sides must be these two records, as SFT reads them.
    void check_all_are(const Words& pairs, const std::string& chosen, const std::string& rejected) const {
        const std::vector<Json> sides = read({chosen, rejected}, "--train-on last-answer"), found = read(pairs);
        REQUIRE(found.size() == pairs.size());
        for (size_t i = 0; i < pairs.size(); i++) {
            INFO(pairs[i]);
            for (const char* key : {"input_ids", "labels", "images"}) {
                CHECK(found[i]["chosen"][key] == sides[0][key]);
                CHECK(found[i]["rejected"][key] == sides[1][key]);
            }
            CHECK(!found[i].contains("warnings"));
        }
    }
};

}  // namespace

TEST_CASE("pairs: the spellings of TRL, LLaMA-Factory and ms-swift give the same two sequences") {
    const PairFile file;
    file.check_all_are(
        {R"({"prompt": [$Q], "chosen": [$GOOD], "rejected": [$BAD]})",
         R"({"prompt": [$Q], "chosen": "this one", "rejected": "that"})",
         R"({"prompt": "Which?", "chosen": [$GOOD], "rejected": [$BAD]})",
         R"({"chosen": [$Q, $GOOD], "rejected": [$Q, $BAD]})",
         R"({"prompt": [$Q], "chosen": [$Q, $GOOD], "rejected": [$Q, $BAD]})",
         R"({"prompt": "Which?", "chosen": [$Q, $GOOD], "rejected": [$Q, $BAD], "messages": [$Q, $GOOD]})",
         R"({"conversations": [$q], "chosen": $good, "rejected": $bad})",
         R"({"instruction": "Which?", "input": "", "chosen": "this one", "rejected": "that"})",
         R"({"system": "", "question": "Which?", "chosen": "this one", "rejected": "that"})",
         R"({"messages": [$Q, $GOOD], "rejected_response": "that"})",
         R"({"prompt": "Which?", "chosen": "this one", "rejected": $BAD})",
         R"({"system": "", "prompt": "Which?", "response": "this one", "rejected_response": "that"})",
         R"({"messages": [$Q, $GOOD], "rejected_response": [$BAD]})",
         R"({"messages": [$Q, $GOOD], "rejected_messages": [$Q, $BAD]})",
         R"({"conversation": [{"human": "Which?", "assistant": "this one"}], "rejected_response": "that"})",
         R"({"query": "Which?", "response": "this one", "rejected_response": "that"})"},
        R"({"messages": [$Q, $GOOD]})", R"({"messages": [$Q, $BAD]})");
    file.check_all_are(
        {R"({"prompt": [$Q, $BAD, $Q], "chosen": [$GOOD], "rejected": [$BAD]})",
         R"({"chosen": [$Q, $BAD, $Q, $GOOD], "rejected": [$Q, $BAD, $Q, $BAD]})",
         R"({"query": "Which?", "history": [["Which?", "that"]], "response": "this one", "rejected_response": "that"})"},
        R"({"messages": [$Q, $BAD, $Q, $GOOD]})", R"({"messages": [$Q, $BAD, $Q, $BAD]})");
    const std::string with_tool = R"("messages": [$Q, $GOOD, {"role": "tool", "content": "4"}, $GOOD])";
    CHECK(file.read({"{" + with_tool + R"(, "rejected_response": "that"})"})[0]["rejected"]["labels"] ==
          file.read({R"({"messages": [$Q, $BAD]})"}, "")[0]["labels"]);
    check_mentions(
        file.read({R"({"problem": "2+2", "chosen": "It is 4", "rejected": "It is 5"})"})[0]["warnings"].at(0),
        {"problem"});
    file.check_all_are({R"({"prompt": "The sky is", "chosen": " é blue", "rejected": " è green"})",
                        R"({"chosen": "The sky is é blue", "rejected": "The sky is è green"})"},
                       R"({"prompt": "The sky is", "completion": " é blue"})",
                       R"({"prompt": "The sky is", "completion": " è green"})");
    file.check_all_are(
        {R"({"messages": [$Q, $GOOD], "images": ["00.png", "01.png"], "rejected_images": ["00.png", "02.png"]})"},
        R"({"messages": [$Q, $GOOD], "images": ["00.png", "01.png"]})",
        R"({"messages": [$Q, $GOOD], "images": ["00.png", "02.png"]})");
}

TEST_CASE("pairs: inspect shows both sides, and --max-tokens cuts each") {
    const PairFile file;
    const Words line{R"({"prompt": [$Q], "chosen": [$GOOD], "rejected": [$BAD]})"};
    check_mentions(succeed(file.inspect(line)).out,
                   {"--- chosen", "⟦this one<|im_end|>⟧", "--- rejected", "⟦that<|im_end|>⟧"});
    check_mentions(
        file.read({R"({"chosen": [$Q, $GOOD, $Q, $GOOD], "rejected": [$Q, $BAD, $Q, $GOOD]})"})[0]["warnings"].at(0),
        {"differ before"});
    const size_t most = file.read(line)[0]["rejected"]["input_ids"].size() - 1;
    const Json cut = file.read(line, fmt::format("--loss dpo --max-tokens {}", most))[0];
    CHECK((cut["cut"] == true && cut["chosen"]["labels"].size() == most && cut["rejected"]["labels"].size() == most));
}

TEST_CASE("pairs: equal or empty sides are bad samples, and the wrong kind of record names the flag") {
    const PairFile file;
    const std::vector<std::pair<std::string, std::string>> bad{
        {R"({"prompt": [$Q], "chosen": [$GOOD], "rejected": "this one"})", "the pair's two sides are equal"},
        {R"({"prompt": [$Q], "chosen": [$GOOD], "rejected": []})", "the pair's \"rejected\" is empty"},
        {R"({"prompt": "a", "chosen": "", "rejected": "b"})", "the pair's \"chosen\" is empty"},
        {R"({"chosen": [$Q, $GOOD], "rejected": [$Q, {"role": "assistant", "content": " "}]})",
         "the pair's rejected answer is empty"},
        {R"({"chosen": [$Q], "rejected": [$Q, $BAD]})", "the pair's chosen side does not end with an answer"},
        {R"({"prompt": [$Q], "chosen": [$GOOD]})", "the pair has no \"rejected\""},
        {R"({"problem": "Which?", "chosen": "yes", "rejected": "no"})", "the pair has no prompt"},
        {R"({"messages": [$Q, $GOOD]})", "--loss dpo takes pairs"}};
    Words lines{R"({"prompt": [$Q], "chosen": [$GOOD], "rejected": [$BAD]})"};
    check_mentions(attempt(file.inspect(lines, "")).errors, {"pairs.jsonl:1: ", "--loss dpo"});
    for (const auto& entry : bad) lines.push_back(entry.first);
    const Outcome outcome = succeed(file.inspect(lines, "--loss dpo --json --bad-samples skip"));
    CHECK(outcome.json_lines().size() == 1);
    for (size_t i = 0; i < bad.size(); i++)
        check_mentions(outcome.errors, {fmt::format("pairs.jsonl:{}: {}", i + 2, bad[i].second)});
    check_refused(file.inspect(lines, "--loss dpo --train-on all"), {"--train-on all"});
    check_refused(file.inspect(lines, "--loss dpo --seq-len 8"), {"--seq-len"});
}

}  // namespace titanite::test
