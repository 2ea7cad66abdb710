// Nothing of the user's is overwritten.
#include "tests/commands/train/small_run.h"

namespace titanite::test {

TEST_CASE_FIXTURE(SmallRun, "overwrite: an input in --out is refused, by any path or link") {
    succeed(words("--steps 1 --resume"));
    const WeightMap weights = read_weights(out / "model");
    const std::string metrics = read_file(out / "metrics.jsonl");
    fs::create_directory_symlink(out / "model", scratch / "link");
    fs::create_directory(scratch / "links");
    for (const std::string& name : names_in(out / "model"))
        fs::create_symlink(out / "model" / name, scratch / "links" / name);
    fs::create_hard_link(out / "metrics.jsonl", scratch / "same.jsonl");
    for (const Words& input : {Words{"--model", out / "checkpoints/../model/"},
                               {"--model", scratch / "link"},
                               {"--model", scratch / "links"},
                               {"--model", checkpoint(1), "--init", "scratch"},
                               {"--eval-data", scratch / "same.jsonl"},
                               {"--data", scratch.write("run/model/more/data.jsonl", "{\"text\": \"a\"}")}}) {
        check_refused(words("--steps 2 --resume") + input, {"would replace"});
    }
    CHECK((read_weights(out / "model") == weights));
    CHECK(read_file(out / "metrics.jsonl") == metrics);
}

TEST_CASE_FIXTURE(SmallRun, "overwrite: --resume does not start over in a folder that holds something else") {
    for (const char* name :
         {"model/a", "adapter/a", "metrics.jsonl", "skipped.jsonl", "unfinished", "checkpoints/step-5/a"}) {
        fs::remove_all(out);
        const fs::path mine = scratch.write(fs::path("run") / name, "mine");
        check_refused(words("--steps 1 --resume --bad-samples skip"), {"choose another folder"});
        CHECK(read_file(mine) == "mine");
    }
    fs::remove_all(out);
    scratch.write("run/unfinished", "");
    scratch.write("run/model/a", "mine");
    check_refused(words("--steps 1 --resume"), {"no whole checkpoint", out / "model"}, 2);
}

TEST_CASE_FIXTURE(SmallRun, "overwrite: a run that is made longer replaces only what it wrote itself") {
    const fs::path config = scratch.write("run/config.toml", "keep = 1  # mine\n");
    const auto train = [&](int steps) {
        succeed(words(fmt::format("--steps {} --resume --lora-rank 2", steps)) + Words{"--config", config});
    };
    train(1);
    scratch.write("run/model/model.gguf", "mine");
    succeed({"export", "--checkpoint", checkpoint(1), "--out", checkpoint(1) / "export"});
    train(2);
    flip_bit(out / "adapter/adapter_config.json", 10);
    train(3);
    CHECK(read_file(out / "model-earlier/model.gguf") == "mine");
    CHECK(read_file(config) == "keep = 1  # mine\n");
    CHECK(names_in(out / "checkpoints") == Names{"step-1", "step-3"});
    CHECK(names_in(out) == Names{".lock", ".saved", "adapter", "adapter-earlier", "checkpoints", "config.toml",
                                 "config-as-run.toml", "metrics.jsonl", "model", "model-earlier", "report.html",
                                 "tensorboard"});
}

TEST_CASE_FIXTURE(SmallRun, "overwrite: edits to a run's own config are kept") {
    succeed(words("--steps 1 --resume"));
    const std::string edited = read_file(out / "config.toml") + "# my notes\n";
    const fs::path config = scratch.write("run/config.toml", edited);
    for (const char* steps : {"2", "3"}) succeed({"train", "--config", config, "--resume", "--steps", steps});
    check_mentions(read_file(config), {"\nsteps = 3\n"});
    CHECK(read_file(out / "config-earlier.toml") == edited);
    CHECK_FALSE(fs::exists(out / "config-earlier-2.toml"));
}

TEST_CASE_FIXTURE(SmallRun, "overwrite: the weights with the lowest eval loss outlive --keep, and a resume") {
    const Words flags = words_of("--lr 0.03 --lr-schedule constant --eval-every 3 --keep 1 --resume --eval-data") +
                        Words{scratch.write("held.jsonl", "{\"text\": \"Sandstone was once a beach.\"}")};
    succeed(words("--steps 30 --save-every 10") + flags, 2);
    check_mentions(succeed(words("--steps 40 --save-every 10") + flags).errors, {"titanite export --checkpoint"});
    std::pair<double, int64_t> best{HUGE_VAL, 0};
    for (const Json& line : read_lines(out / "metrics.jsonl"))
        best = std::min(best, {line.value("eval_loss", HUGE_VAL), line["step"]});
    REQUIRE(best.second < 30);
    CHECK(checkpoint_steps(out) == std::vector<int64_t>{40, best.second});
    succeed({"export", "--checkpoint", checkpoint(best.second), "--out", scratch / "best"});
    CHECK(loss_of({"--model", scratch / "best", "--data", scratch / "held.jsonl"}) == doctest::Approx(best.first));
}

TEST_CASE_FIXTURE(SmallRun, "overwrite: after a change of --eval-data, --keep has the best weights on the new data") {
    const std::string flags = " --lr 0.03 --lr-schedule constant --eval-every 3 --keep 1 --resume --eval-data";
    succeed(words("--steps 9" + flags) + Words{kept / "data.jsonl"});
    succeed(words("--steps 30" + flags) + Words{scratch.write("other.jsonl", "{\"text\": \"QZX#@ 7719 ~~\"}")});
    std::array<std::pair<double, int64_t>, 2> best;  // before the change, and after
    best.fill({HUGE_VAL, 0});
    for (const Json& line : read_lines(out / "metrics.jsonl")) {
        auto& lowest = best[line["step"] > 9 ? 1 : 0];
        lowest = std::min(lowest, {line.value("eval_loss", HUGE_VAL), line["step"]});
    }
    REQUIRE(best[0].first < best[1].first);
    REQUIRE(best[1].second < 30);
    CHECK(checkpoint_steps(out) == std::vector<int64_t>{30, best[1].second});
}

TEST_CASE_FIXTURE(SmallRun, "overwrite: --graph replaces only a graph's files, and prepare no list") {
    const Words plan{"plan", "--model", "tiny-text", "--seq-len", "8", "--graph", scratch / "graph"};
    for (const char* ranks : {"1", "2", "1"}) succeed(plan + Words{"--ranks", ranks});
    CHECK_FALSE(fs::exists(scratch / "graph/rank-1.json"));
    for (const char* name : {"groups.json", "timeline.json", "rank-0.json", "rank-0.dot", "chakra.7.et"}) {
        const fs::path mine = scratch.write(fs::path("graph") / name, "{\"mine\": 1}");
        check_refused(plan, {mine});
        CHECK(read_file(mine) == "{\"mine\": 1}");
        fs::remove(mine);
    }
    scratch.write("graph/groups.json", "mine");
    check_refused(words("--steps 1") + Words{"--graph", scratch / "graph"}, {"groups.json"});

    const std::string lines = "{\"text\": \"a\"}\noops\n";
    const fs::path data = scratch.write("shards/skipped.jsonl", lines);
    succeed(
        {"prepare", "--model", kept / "model", "--data", data, "--out", scratch / "shards", "--bad-samples", "skip"});
    CHECK(read_file(data) == lines);
}

}  // namespace titanite::test
