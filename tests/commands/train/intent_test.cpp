// A command scores or trains what the user meant.
#include "tests/commands/train/small_run.h"

namespace titanite::test {

TEST_CASE_FIXTURE(SmallRun, "intent: with a run's config, eval and generate take its result and its held-out data") {
    const fs::path held = scratch.write("held.jsonl", "{\"text\": \"Sand.\"}");
    for (const Words& flags : {Words{"--eval-data", held}, words_of("--eval-split 0.3 --init scratch")}) {
        fs::remove_all(out);
        succeed(words("--steps 5") + flags);
        const double reported = read_lines(out / "metrics.jsonl").back()["eval_loss"];
        const Words config{"--config", out / "config.toml"}, model{"--model", out / "model"};
        CHECK(loss_of(config) == doctest::Approx(reported));
        CHECK(loss_of(config + model) == doctest::Approx(reported));
        CHECK(loss_of(config + Words{"--data", kept / "data.jsonl", "--model", kept / "model"}) ==
              doctest::Approx(loss_of({"--data", kept / "data.jsonl", "--model", kept / "model"})));
        const Words generate = words_of("generate --raw --prompt Slate --max-new-tokens 8");
        CHECK(succeed(generate + config).out == succeed(generate + model).out);
    }
}

TEST_CASE_FIXTURE(SmallRun, "intent: a run's config follows it when it moves, and never stands for its base") {
    succeed(words("--steps 2 --resume"));
    const double trained = loss_of({"--model", out / "model", "--data", kept / "data.jsonl"});
    const fs::path copy = scratch.copy(out / "config.toml", "copy.toml");
    fs::rename(out, scratch / "moved");
    check_refused({"eval", "--config", copy}, {"model is not in", "--model"});

    succeed(words("--steps 1 --resume"));  // another run, in the old place
    CHECK(loss_of({"--config", scratch / "moved/config.toml"}) == trained);
    succeed(words(endless + "--resume --time-limit 0.001"));  // which leaves the model of its first step
    check_refused({"eval", "--config", out / "config.toml"}, {"has not finished", "titanite export"});
}

TEST_CASE_FIXTURE(SmallRun, "intent: an adapter beside the weights is not passed over") {
    const fs::path model = scratch.copy(kept / "model", "base");
    scratch.write("base/adapter_config.json", "{}");
    for (const Words& command :
         {words("--steps 1"), Words{"eval", "--data", kept / "data.jsonl"}, Words{"generate", "--prompt", "a"}})
        check_refused(command + Words{"--model", model}, {"adapter beside the weights"});
    succeed(words("--steps 1 --init scratch") + Words{"--model", model});
    CHECK_FALSE(fs::exists(out / "model/adapter_config.json"));
}

TEST_CASE_FIXTURE(SmallRun, "intent: a resume finds any edit to what was trained on, and allows others") {
    const auto check_edits = [&](const fs::path& data, const std::string& flags, const fs::path& file, size_t seen) {
        INFO(data.string(), " ", flags);
        fs::remove_all(out);
        succeed(words(flags + " --steps 1 --resume", out, data));
        flip_bit(file, seen);
        check_refused(words(flags + " --steps 2 --resume", out, data), {"the content differs"});
        flip_bit(file, seen);
    };
    const fs::path lines = scratch.copy(kept / "data.jsonl", "data.jsonl");
    check_edits(lines, "--no-shuffle --seq-len 16", lines, read_file(lines).find("Marble"));
    flip_bit(lines, read_file(lines).find("Pumice"));
    check_mentions(succeed(words("--no-shuffle --seq-len 16 --steps 2 --resume", out, lines)).errors,
                   {"resuming after step 1", "data files: the content differs"});

    // Too large for the files' fingerprint, which samples them.
    std::string large;
    for (int i = 0; i < 3; i++)
        large += fmt::format("{{\"text\": \"sample {}\"}}\n{}\n", i, std::string(i == 0 ? 100'000 : 0, ' '));
    const fs::path file = scratch.write("large.jsonl", large + std::string(150 << 20, ' '));
    check_edits(file, "", file, large.find("sample 1"));

    succeed({"prepare", "--model", kept / "model", "--data", lines, "--out", scratch / "shards"});
    check_edits(scratch / "shards", "--seq-len 16", scratch / "shards/shard_000000.bin", 1030);

    const fs::path image = scratch.copy(fixture("vl-video/videos/six-0.png"), "a.png");
    check_edits(scratch.write("images.jsonl", R"({"instruction": "<image>", "output": "a", "image": "a.png"})"), "",
                image, fs::file_size(image) - 1);
}

TEST_CASE_FIXTURE(SmallRun, "intent: a folder's splits are kept apart") {
    int count = 1;
    for (const char* name : {"train-0.jsonl", "latest.jsonl", "my_Test.jsonl", "dev1.jsonl", "x.validation.jsonl"}) {
        std::string lines;
        for (int i = 0; i < count; i++) lines += "{\"text\": \"a\"}\n";
        scratch.write(fs::path("set") / name, lines);
        count *= 2;
    }
    check_mentions(succeed(words("--steps 1", out, scratch / "set") + Words{"--eval-data", scratch / "set"}).errors,
                   {"from 3 samples", "evaluation: 24 samples", "dev1.jsonl and 2 more: left out"});
    const auto scored = [&](const fs::path& data) -> int {
        return succeed({"eval", "--json", "--model", kept / "model", "--data", data}).json_lines()[0]["samples"];
    };
    CHECK(scored(scratch / "set") == 24);
    for (const char* name : {"dev1.jsonl", "x.validation.jsonl"}) fs::remove(scratch / "set" / name);
    CHECK(scored(scratch / "set") == 4);
    CHECK(scored(scratch / "set/latest.jsonl") == 2);
}

}  // namespace titanite::test
