// --loss dpo: its steps, and that its reference stays the starting model.
#include <numbers>

#include "tests/commands/train/small_run.h"

namespace titanite::test {
namespace {

// Shuffled, so that a run of a few steps has not met all the pairs.
struct PairRun {
    const ReferenceCase reference{"dpo-vl"};
    Scratch scratch;
    const fs::path out = scratch / "run";

    Words words(const std::string& flags, const fs::path& folder = {}, const fs::path& data = {}) const {
        const fs::path& from = reference.folder;
        return Words{"train",
                     "--model",
                     from / "model",
                     "--data",
                     data.empty() ? from / "data.jsonl" : data,
                     "--out",
                     folder.empty() ? out : folder} +
               words_of(
                   "--loss dpo --batch-size 4 --lr 0.002 --adam-eps 1e-4 --lr-schedule constant --warmup-steps 0 "
                   "--threads 1 " +
                   flags);
    }
    std::vector<Json> steps() const { return read_lines(out / "metrics.jsonl"); }
};

void check_near(const Json& actual, const Json& expected) {
    CHECK(actual.get<double>() == doctest::Approx(expected.get<double>()).epsilon(1e-4));
}

void check_starts_level(const Json& step) {
    CHECK(step["loss"].get<double>() == doctest::Approx(std::numbers::ln2).epsilon(1e-12));
    CHECK(step["reward_margin"] == 0);
}

}  // namespace

TEST_CASE("dpo: takes the reference's steps on text, and TRL's with images, with the same rewards") {
    ReferenceCase("dpo").check_training(1);
    const PairRun run;
    succeed(run.reference.train_words(run.out));
    run.reference.check_run(run.out, false);
    for (const Json& step : run.steps()) {
        for (const char* key : {"reward_margin", "reward_accuracy"})
            check_near(step[key], run.reference.expected["steps"][step["step"].get<size_t>() - 1][key]);
    }
}

TEST_CASE("dpo: every axis takes the same steps") {
    for (const auto& [ranks, layout] : {std::pair(1, "--micro-tokens 1 --recompute full"),
                                        {4, "--tp 2 --cp 2 --vision-tp 2"},
                                        {4, "--dp 2 --pp 2"},
                                        {4, "--cp 2 --place embedding=0 vision=0,1 decoder=2,3"}}) {
        INFO(layout);
        ReferenceCase("dpo-vl").check_training(ranks, words_of(layout));
    }
    ReferenceCase("dpo").check_training(2, words_of("--pp 2 --pp-schedule zbv"));
}

TEST_CASE("dpo: experts and delta nets take the same steps in a mixed layout as alone") {
    const PairRun run;
    const auto steps_of = [&](int ranks, const std::string& layout) {
        const fs::path out = run.scratch / std::to_string(ranks);
        succeed(run.words("--steps 2 --moe-balance-loss 0.1 " + layout, out) +
                    Words{"--model", fixture("qwen35-moe/model")},
                ranks);
        return read_lines(out / "metrics.jsonl");
    };
    const std::vector<Json> alone = steps_of(1, ""), mixed = steps_of(4, "--cp 2 --ep 2");
    check_starts_level(alone[0]);
    for (const char* key : {"loss", "grad_norm"}) check_near(mixed[1][key], alone[1][key]);
}

TEST_CASE("dpo: the ViT encodes a pair's images once, and plan counts both sides") {
    const PairRun run;
    const auto planned = [&](const std::string& flags) {
        const Words sample = words_of("--seq-len 100 --image-size 64x64 --device cpu --json " + flags);
        return succeed(Words{"plan", "--model", run.reference.folder / "model"} + sample).json_lines()[0];
    };
    CHECK(planned("--loss dpo --batch-size 1")["tokens"] == planned("--batch-size 2")["tokens"]);

    // A placed tower counts its own tokens.
    succeed(run.words("--no-shuffle --steps 1 --batch-size 1 --place vision=1 decoder=0"), 2);
    const Json pair = succeed(run.reference.words("inspect") + words_of("--loss dpo --json")).json_lines()[0];
    const Json grid = pair["chosen"]["images"].at(0)["grid"];
    CHECK(pair["rejected"]["images"] == pair["chosen"]["images"]);
    CHECK(run.steps()[0]["ranks"][1]["tokens"] == grid[0].get<int>() * grid[1].get<int>() / 4);
}

TEST_CASE("dpo: a resumed run keeps its reference, however long it gets, and whatever became of the scores") {
    const PairRun run;
    const fs::path unbroken = run.scratch / "unbroken", scores = run.out / "reference-scores.txt";
    succeed(run.words("--steps 8", unbroken));

    check_mentions(succeed(run.words("--steps 8 --time-limit 0")).errors, {"scored 4 pairs", "stopped after step 1"});
    check_mentions(succeed(run.words("--steps 2 --resume")).errors, {"scored 4 pairs"});
    succeed(run.words("--steps 5 --resume"));
    CHECK(succeed(run.words("--steps 6 --resume")).errors.find("scored") == std::string::npos);
    flip_bit(scores, read_file(scores).find('\n') + 21);  // in the first pair's first number
    succeed(run.words("--steps 7 --resume"));
    fs::remove(scores);
    succeed(run.words("--steps 8 --resume --tp 2"), 2);

    const std::vector<Json> expected = read_lines(unbroken / "metrics.jsonl"), actual = run.steps();
    REQUIRE(actual.size() == 8);
    for (size_t step = 0; step < 8; step++) check_near(actual[step]["reward_margin"], expected[step]["reward_margin"]);
    check_refused(run.words("--steps 9 --resume --loss sft --bad-samples skip"), {"--loss"});
}

TEST_CASE("dpo: pairs that a resume changes are scored by the starting model, and bad ones are skipped") {
    const PairRun run;
    const fs::path folder = run.scratch.copy(run.reference.folder, "case"), data = folder / "data.jsonl";
    run.scratch.write("case/data.jsonl", R"({"prompt": "a", "chosen": "b", "rejected": "b"})"
                                         "\n" +
                                             read_file(data));
    check_refused(run.words("", {}, data), {"data.jsonl:1: ", "equal"});

    // With a rate of 0 the policy is the starting model, so any score that is not its own shows as a margin.
    const std::string still = "--lr 0 --bad-samples skip --no-shuffle --batch-size 6 ";
    succeed(run.words(still + "--epochs 1 --save-every 9", {}, data));
    succeed(run.words(still + "--epochs 2 --resume --min-pixels 4096 --max-pixels 4096", {}, data));
    for (const Json& step : run.steps()) check_starts_level(step);
    CHECK(run.steps().size() == 6);
    CHECK(read_lines(run.out / "skipped.jsonl").size() == 1);
}

TEST_CASE("dpo: with LoRA or an adapter the reference is what the run started from, for eval too") {
    const PairRun run;
    const fs::path data = run.reference.folder / "data.jsonl", second = run.scratch / "second";
    const auto evaluated = [&](const Words& flags) { return succeed(Words{"eval", "--json"} + flags).json_lines()[0]; };
    const Words held_out{"--eval-data", data, "--steps", "3", "--lr", "0.01"};

    succeed(run.words("--lora-rank 2 --save-dtype fp32") + held_out);
    check_starts_level(run.steps()[0]);
    const Json last = run.steps().back();
    CHECK(last["eval_reward_margin"] > 0.01);
    const Words pairs{"--loss", "dpo", "--data", data};
    for (const Words& flags : {Words{"--model", run.reference.folder / "model", "--adapter", run.out / "adapter"},
                               Words{"--model", run.out / "model", "--reference", run.reference.folder / "model"}}) {
        const Json result = evaluated(pairs + flags);
        for (const std::string key : {"loss", "reward_margin", "reward_accuracy"})
            check_near(result[key], last["eval_" + key]);
    }

    succeed(run.words("--save-dtype fp32", second) + held_out + Words{"--adapter", run.out / "adapter"});
    const std::vector<Json> steps = read_lines(second / "metrics.jsonl");
    check_starts_level(steps[0]);
    CHECK(steps[0]["initial_eval_reward_margin"] == 0);
    check_near(evaluated({"--config", second / "config.toml"})["reward_margin"], steps.back()["eval_reward_margin"]);
    check_refused(Words{"eval", "--model", run.out / "model", "--reference", fixture("qwen3/model")} + pairs,
                  {"--reference"});
}

}  // namespace titanite::test
