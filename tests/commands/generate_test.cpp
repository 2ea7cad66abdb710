// generate --data: a batch changes no answer.
#include <fmt/format.h>

#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

Words predictions_of(const Words& words, int ranks = 1) {
    Words predictions;
    for (const Json& line : succeed(words + words_of("--threads 1"), ranks).json_lines())
        predictions.push_back(line["prediction"]);
    return predictions;
}

}  // namespace

TEST_CASE("generate: among other questions, each family's gets transformers' greedy answer") {
    for (const std::string& name : case_names) {
        const ReferenceCase reference(name);
        if (!reference.expected.contains("generate")) continue;
        INFO(name);
        const Json& asked = reference.expected["generate"];
        const Scratch scratch;
        const std::string own = json_line({{"prompt", asked["prompt"]}, {"images", asked.value("images", Json())}});
        const std::string longer = json_line({{"prompt", "a longer question than some, about nothing"}});
        const fs::path data =
            scratch.write("data.jsonl", fmt::format("{0}{1}{2}{1}{1}", longer, own, json_line({{"prompt", "b"}})));
        const Words answers =
            predictions_of({"generate", "--model", reference.folder / "model", "--data", data, "--media-root",
                            reference.folder, "--batch-size", "3", "--max-new-tokens", asked["max-new-tokens"].dump()});
        REQUIRE(answers.size() == 5);
        for (const int index : {1, 3, 4}) CHECK(answers[index] == asked["text"].get<std::string>());
    }
}

TEST_CASE("generate: neither the batch nor the ranks change an answer, greedy or drawn") {
    for (const auto& [name, flags] : {std::pair("qwen35-moe", "--dtype bf16"),  // with videos
                                      {"mistral", ""},
                                      {"vl-video", "--temperature 1 --top-p 0.9 --seed 3"}}) {
        INFO(name);
        const Words words =
            ReferenceCase(name).words("generate") + words_of(std::string("--max-new-tokens 12 ") + flags);
        const Words alone = predictions_of(words + words_of("--batch-size 1"));
        CHECK(std::set(alone.begin(), alone.end()).size() > alone.size() / 2);
        CHECK(predictions_of(words + words_of("--batch-size 5"), 2) == alone);
    }
}

TEST_CASE("generate: lines come in file order with their references, and the share that match comes last") {
    const Scratch scratch;
    const Words model{"generate", "--model", fixture("qwen3/model"), "--max-new-tokens", "2"};
    const auto answer_to = [&](const Words& flags) {
        return predictions_of(model + Words{"--data", scratch.write("one.jsonl", R"({"prompt": "Hi"})")} + flags)[0];
    };
    const std::string answer = answer_to({});
    CHECK(answer + "\n" == succeed(model + words_of("--prompt Hi")).out);
    for (const char* flags : {"--raw", "--system Be"})
        CHECK(answer_to(words_of(flags)) + "\n" == succeed(model + words_of("--prompt Hi") + words_of(flags)).out);

    const fs::path data =
        scratch.write("data.jsonl", json_line({{"instruction", "Hi"}, {"output", " " + answer + "\n"}}) +
                                        json_line({{"instruction", "Hi"}}) + "{\"messages\": 3}\n" +
                                        json_line({{"question", "Hi"}, {"chosen", "this"}, {"rejected", "that"}}));
    check_refused(model + Words{"--data", data}, {"data.jsonl:3: ", "--bad-samples skip"}, 2);
    const Outcome outcome = succeed(model + Words{"--data", data, "--bad-samples", "skip"}, 5);
    const std::vector<Json> lines = outcome.json_lines();
    REQUIRE(lines.size() == 3);
    for (const Json& line : lines) CHECK(line["prediction"] == answer);
    CHECK((lines[0]["exact_match"] == true && !lines[1].contains("reference")));
    CHECK((lines[2]["line"] == 4 && lines[2]["reference"] == "this"));
    CHECK(outcome.errors.ends_with("exact match: 50.0% (1 of 2)\n"));

    check_refused(model, {"--prompt or --data"});
    check_refused(model + Words{"--data", data, "--prompt", "Hi"}, {"give one"});
    check_refused(model + Words{"--data", data, "--image", "a.png"}, {"--image"});
}

}  // namespace titanite::test
