// Which samples a run meets, in which order, and what becomes of the bad ones.
#include <set>

#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

// With the byte tokenizer, n letters make n + 1 tokens. So a step's token count tells which samples it had.
struct TinyRun {
    TinyRun() { succeed({"new", "--model", "tiny-vl", "--out", scratch / "model"}); }

    static std::string sample(int tokens) { return json_line({{"text", std::string(tokens - 1, 'a')}}); }

    Words words(const std::string& data, const Words& flags) const {
        fs::remove_all(scratch / "run");
        return Words{"train",
                     "--model",
                     scratch / "model",
                     "--init",
                     "scratch",
                     "--data",
                     scratch.write("data.jsonl", data),
                     "--out",
                     scratch / "run"} +
               flags;
    }

    std::vector<int> tokens() const {
        std::vector<int> counts;
        for (const Json& step : read_lines(scratch / "run/metrics.jsonl")) counts.push_back(step["tokens"]);
        return counts;
    }

    std::vector<int> tokens(const std::string& data, const Words& flags, int ranks = 1) const {
        succeed(words(data, flags), ranks);
        return tokens();
    }

    // Its header can be read, but not its pixels.
    std::string cut_image_sample() const {
        const std::string png = read_file(fixture("vl-dense/images/03.png"));
        scratch.write("cut.png", png.substr(0, png.size() / 2));
        return image_sample("cut.png");
    }

    static std::string image_sample(const std::string& path, const std::string& answer = "a") {
        const Json question =
            Json::array({{{"type", "image"}, {"image", path}}, {{"type", "text"}, {"text", "Which?"}}});
        return json_line({{"messages", Json::array({{{"role", "user"}, {"content", question}},
                                                    {{"role", "assistant"}, {"content", answer}}})}});
    }

    Scratch scratch;
    const std::string five = sample(2) + sample(4) + sample(8) + sample(16) + sample(32);
    const std::string unlabelled = R"({"messages": [{"role": "user", "content": "hi"}]})"
                                   "\n";
};

}  // namespace

TEST_CASE_FIXTURE(TinyRun, "data: steps repeat the data, and epochs end with a short batch") {
    CHECK(tokens(five, {"--no-shuffle", "--batch-size", "2", "--steps", "4"}) == std::vector{6, 24, 34, 12});
    CHECK(tokens(five, {"--no-shuffle", "--batch-size", "2"}, 3) == std::vector{6, 24, 32});
    CHECK(tokens(five, {"--no-shuffle", "--batch-size", "7", "--epochs", "2"}) == std::vector{68, 56});
}

TEST_CASE_FIXTURE(TinyRun, "data: each epoch is a new permutation, which depends on the seed and not on the ranks") {
    const Words flags{"--batch-size", "1", "--epochs", "3"};
    const std::vector<int> order = tokens(five, flags);
    REQUIRE(order.size() == 15);
    for (const int start : {0, 5, 10})
        CHECK(std::is_permutation(order.begin() + start, order.begin() + start + 5,
                                  std::vector{2, 4, 8, 16, 32}.begin()));
    CHECK_FALSE(std::equal(order.begin(), order.begin() + 10, order.begin() + 5));
    CHECK(tokens(five, flags, 3) == order);
    CHECK(tokens(five, flags + Words{"--seed", "1"}) != order);
}

TEST_CASE_FIXTURE(TinyRun, "data: a bad sample stops the run before it starts, with its line") {
    check_refused(words(five + "\n{\"text\": \n" + five, {"--batch-size", "1"}),
                  {"data.jsonl:7: ", "--bad-samples skip"}, 3);
    check_refused(words(five + cut_image_sample(), {"--batch-size", "1"}), {"data.jsonl:6: ", "cut.png"}, 2);
    CHECK_FALSE(fs::exists(scratch / "run"));

    // Also behind more pixels than are worth decoding twice.
    const std::string large = image_sample(fixture("vl-dense/images/03.png"));
    check_refused(words(large + large + large + large + image_sample("absent.png"),
                        {"--no-shuffle", "--batch-size", "1", "--min-pixels", "2000000"}),
                  {"data.jsonl:5: ", "absent.png"});
    CHECK_FALSE(fs::exists(scratch / "run"));
}

TEST_CASE_FIXTURE(TinyRun, "data: a bad sample far into the data does not cost the steps before it") {
    std::string data;
    for (int i = 0; i < 4200; i++) data += sample(2);
    const Words flags{"--no-shuffle", "--batch-size", "1400"};
    check_refused(words(data + "oops\n", flags), {"data.jsonl:4201: ", "model-after-step-3"}, 2);
    CHECK(tokens().size() == 3);
    CHECK(fs::exists(scratch / "run/model-after-step-3/model.safetensors"));
    CHECK_FALSE(fs::exists(scratch / "run/model"));
}

TEST_CASE_FIXTURE(TinyRun, "data: skipping bad samples gives the run of a clean file, and lists each once") {
    const std::string dirty =
        "oops\n" + sample(2) + sample(4) + cut_image_sample() + sample(8) + "[]\n" + sample(16) + sample(32);
    const Words flags{"--no-shuffle", "--batch-size", "2", "--steps", "7", "--bad-samples", "skip"};
    for (const int ranks : {1, 3}) {
        const std::vector<int> clean = tokens(five, flags, ranks);
        const WeightMap weights = read_weights(scratch / "run/model");
        CHECK(tokens(dirty, flags, ranks) == clean);
        CHECK((read_weights(scratch / "run/model") == weights));
        std::multiset<int> lines;
        for (const Json& skipped : read_lines(scratch / "run/skipped.jsonl")) lines.insert(skipped["line"].get<int>());
        CHECK(lines == std::multiset{1, 4, 6});
    }
    check_refused(words("oops\n" + cut_image_sample(), flags), {"every sample is bad"}, 2);
}

TEST_CASE_FIXTURE(TinyRun, "data: samples without labels are counted, and a data set of them is an error") {
    const Outcome outcome =
        succeed(words(unlabelled + unlabelled + unlabelled + sample(4), {"--no-shuffle", "--batch-size", "2"}));
    check_mentions(outcome.errors, {"data.jsonl:1: ", "3 samples had no supervised token", "ended at step 1 of 2"});
    CHECK(tokens() == std::vector{14});
    check_refused(words(unlabelled + unlabelled, {"--steps", "5"}), {"no sample has a supervised token"}, 2);
}

TEST_CASE_FIXTURE(TinyRun, "data: --max-tokens cuts and counts") {
    check_mentions(succeed(words(five, {"--max-tokens", "10"})).errors, {"cut 2 samples"});
    CHECK(tokens() == std::vector{34});
}

TEST_CASE_FIXTURE(TinyRun, "data: a new model learns to tell pictures apart, and generates its answers") {
    std::string data;
    const Words names{"zero", "one", "two", "three"};
    const auto picture = [](size_t i) { return fixture(fmt::format("vl-dense/images/{:02}.png", i)).string(); };
    for (size_t i = 0; i < names.size(); i++) data += image_sample(picture(i), names[i]);
    const auto exact_match = [&](const Words& model) {
        return succeed(Words{"eval", "--json", "--data", scratch / "data.jsonl"} + model)
            .json_lines()[0]["exact_match"];
    };
    succeed(words(data, {"--batch-size", "4", "--steps", "200", "--lr", "3e-3", "--max-pixels", "1600"}), 2);
    CHECK(exact_match({"--model", scratch / "model", "--init", "scratch"}) == 0);
    CHECK(exact_match({"--model", scratch / "run/model"}) == 1);
    for (size_t i = 0; i < names.size(); i++) {
        CHECK(succeed({"generate", "--model", scratch / "run/model", "--image", picture(i), "--prompt", "Which?",
                       "--dtype", i % 2 == 0 ? "fp32" : "bf16"})
                  .out == names[i] + "\n");
    }
}

TEST_CASE_FIXTURE(TinyRun, "data: each sample is read once, by one rank") {
    std::string data;
    for (int i = 0; i < 40; i++) data += sample(200 + i);
    for (const int ranks : {1, 3}) {
        for (const std::string bad_samples : {"stop", "skip"}) {  // with the opening check, and without
            succeed(words(data, {"--batch-size", "8", "--bad-samples", bad_samples}), ranks);
            const Json last = read_lines(scratch / "run/metrics.jsonl").back();
            size_t bytes = 0;
            for (const Json& rank : last["ranks"]) bytes += rank["data_bytes"].get<size_t>();
            CHECK(bytes <= (ranks + 1) * data.size());  // each rank also indexes the file
            CHECK(bytes > data.size());
        }
    }
}

TEST_CASE_FIXTURE(TinyRun, "data: however far ahead the threads read, the steps and the skipped samples are the same") {
    std::string data;
    for (int i = 0; i < 12; i++) {
        data += image_sample(fixture(fmt::format("vl-dense/images/{:02}.png", i % 4)), std::string(1 + i, 'a'));
        if (i % 3 == 1) data += i % 2 == 0 ? "oops\n" : cut_image_sample();
    }
    const Words flags =
        words_of("--no-shuffle --batch-size 2 --steps 4 --bad-samples skip --max-pixels 1600 --threads");
    const std::vector<int> alone = tokens(data, flags + Words{"1"});
    const std::vector<Json> steps = read_lines(scratch / "run/metrics.jsonl"),
                            skipped = read_lines(scratch / "run/skipped.jsonl");
    CHECK(skipped.size() == 2);  // of the four, those that the run reaches
    check_mentions(succeed(words(data, flags + Words{"6"})).errors, {"s for data"});
    CHECK(tokens() == alone);
    CHECK(read_lines(scratch / "run/skipped.jsonl") == skipped);
    const Json last = read_lines(scratch / "run/metrics.jsonl").back();
    CHECK(last["loss"].get<double>() == doctest::Approx(steps.back()["loss"].get<double>()).epsilon(1e-5));
    CHECK(last["data_seconds"] == last["ranks"][0]["data_seconds"]);
}

}  // namespace titanite::test
