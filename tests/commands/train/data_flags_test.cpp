// The flags that choose and shape the data, through whole runs.
#include "data/sample_order.h"
#include "tests/commands/train/small_run.h"

namespace titanite::test {
namespace {

// Documents of so many bytes, each of which is a token.
fs::path documents(const Scratch& scratch, const std::string& name, int count, int bytes) {
    std::string lines;
    for (int i = 0; i < count; i++) lines += json_line({{"text", std::string(bytes, static_cast<char>('a' + i))}});
    return scratch.write(name, lines);
}

}  // namespace

TEST_CASE("data weights: every stretch of a run has the shares to a sample, and each part makes whole passes") {
    SampleOrder order({{10, 0.2}, {3, 0.75}, {50, 0.05}}, 1);
    std::vector<int64_t> seen(63), all;
    for (int64_t place = 0; place < 2000; place++) seen.at(all.emplace_back(order.at(place)))++;
    for (size_t i = 0; i < seen.size(); i++) CHECK(seen[i] == (i < 10 ? 40 : i < 13 ? 500 : 2));
    for (auto start = all.begin(); start + 20 < all.end(); ++start) {
        const auto of_second =
            std::count_if(start, start + 20, [](int64_t index) { return index >= 10 && index < 13; });
        REQUIRE(std::abs(of_second - 15) <= 1);
    }
    CHECK(std::set(all.begin(), all.begin() + order.first_pass()).size() == 63);
    for (const int64_t place : {1500, 7, 7, 8, 0}) CHECK(order.at(place) == all[place]);
}

TEST_CASE_FIXTURE(SmallRun, "data weights: a run has them in any layout, and resumes only with them") {
    const Words data{"--data", documents(scratch, "b.jsonl", 2, 10), scratch / "absent"};
    const fs::path first = documents(scratch, "a.jsonl", 9, 2);
    const auto run = [&](const std::string& flags, const fs::path& folder) {
        return words("--batch-size 4 --lr-schedule constant --eval-split 0.1 --resume " + flags, folder, first) + data;
    };
    succeed(run("--steps 5 --data-weights 1 3 0", scratch / "whole"));
    for (const Json& step : read_lines(scratch / "whole/metrics.jsonl")) CHECK(step["tokens"] == 3 + 3 * 11);
    succeed(run("--steps 2 --data-weights 1 3 0", out));
    check_refused(run("--steps 5 --data-weights 1 1 0", out), {"--data-weights: was 1,3,0"});
    succeed(run("--steps 5 --data-weights 1 3 0", out));
    check_same_run(out, scratch / "whole");

    succeed(run("--steps 2 --pp 2 --data-weights 1 3 0", scratch / "stages"), 2);
    CHECK(numbers_of(scratch / "stages").at(1)[1].get<double>() ==
          doctest::Approx(numbers_of(out)[1][1].get<double>()).epsilon(1e-4));
    check_refused(run("--data-weights 1 3", scratch / "bad"), {"2 numbers", "has 3"});
    check_refused(run("--data-weights 1,3,0", scratch / "bad"), {"with spaces between"});
}

TEST_CASE_FIXTURE(SmallRun,
                  "formats: a table with pictures trains as its JSON lines do, shuffled and resumed on 2 ranks") {
    const Words flags = words_of("--chat-format qwen3-vl --lr-schedule constant --batch-size 2 --resume --steps");
    succeed(words("", scratch / "plain", fixture("datasets/plain.jsonl")) + flags + Words{"3"}, 2);
    for (const char* steps : {"1", "3"})
        succeed(words("", out, fixture("datasets/hub.parquet")) + flags + Words{steps}, 2);
    check_same_run(out, scratch / "plain");
}

TEST_CASE_FIXTURE(SmallRun,
                  "data flags: a template and its variables are saved with the model, and a resume keeps to them") {
    const std::string source =
        "{% for m in messages %}{{ m.role }}{{ colon }}{{ m.content }}{{ eos_token }}{% endfor %}";
    const fs::path file = scratch.write("mine.jinja", source), data = scratch.write("a.csv", "q,a\nQ,A\n");
    const Words flags =
        Words{"--chat-template", file} + words_of("--template-var colon=: --columns instruction=q output=a");
    const Words train = words("--steps 1 --resume", out, data) + flags;
    check_mentions(succeed(train + Words{"--eval-data", data}).errors, {"a.csv is trained on too"});
    CHECK(read_file(out / "model/chat_template.jinja") == source);
    const Words inspect{"inspect", "--model", out / "model", "--data", data, "--columns", "instruction=q", "output=a"};
    check_mentions(succeed(inspect).out, {"user:Q<|im_end|>assistant:⟦A<|im_end|>⟧"});
    const Outcome other = succeed(inspect + words_of("--train-on all --template-var colon=[1] comma=2"));
    check_mentions(other.out + other.errors, {"u⟦ser[1]Q", "comma has no effect"});

    check_refused(train + Words{"--train-on", "all"}, {"--train-on: was absent"});
    scratch.write("mine.jinja", source + ".");
    check_refused(train, {"--chat-template: the content differs"});
    scratch.write("mine.jinja", "\n{{ 1 + }}");
    check_refused(train, {"mine.jinja:2: "});
    check_refused(train + Words{"--chat-format", "chatml"}, {"give one"});
    check_refused(inspect + Words{"--template-var", "enable_thinking=False"}, {"write false"});
    check_refused(inspect + Words{"system=sytem"}, {"no column \"sytem\"", "\"q\""});
    check_refused(inspect + Words{"a=system"}, {"The key comes first"});
}

}  // namespace titanite::test
