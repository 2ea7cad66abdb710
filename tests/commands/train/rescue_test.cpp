// A run that must stop keeps its steps, and goes on once the cause is mended.
#include "core/random.h"
#include "tests/commands/train/small_run.h"

namespace titanite::test {

TEST_CASE_FIXTURE(SmallRun, "rescue: signals and faults at random moments lose no finished step") {
    const std::string whole = read_file(kept / "data.jsonl");
    const fs::path data = scratch / "data.jsonl";
    static constexpr std::array signals{SIGTERM, SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGXCPU};
    enum Fault { data_cut = signals.size(), data_removed, data_rewritten, disk_full, kinds };
    for (const int ranks : {1, 2}) {
        fs::remove_all(out);
        const Random random(ranks, "faults");
        for (int round = 0; round < (ranks == 1 ? 20 : 10); round++) {
            const auto kind = static_cast<int>((random.bits(0) % kinds + 3 * round) % kinds);  // each comes up
            const auto rank = static_cast<int>(random.bits(3 * round + 1) % ranks);
            INFO(ranks, " ranks, round ", round, ", fault ", kind, " on rank ", rank);
            write_file(data, whole);
            const std::string before = peek(out / "metrics.jsonl");
            const int64_t steps_before = steps_done();
            LiveRun run(words(endless + "--resume --save-every 3 --keep 1 --bad-samples skip", out, data), ranks);
            await_steps(run, steps_before + 1);
            std::this_thread::sleep_for(std::chrono::duration<double>(0.01 * random.uniform(3 * round + 2)));
            int status = 2;
            if (kind == data_cut) fs::resize_file(data, random.bits(3 * round + 3) % whole.size());
            if (kind == data_removed) fs::remove(data);
            if (kind == data_rewritten) flip_bit(data, 12);
            if (kind == disk_full) {
                run.limit_files(rank, 4096);
                REQUIRE(run.await_words("Make room now"));
                run.limit_files(rank, RLIM_INFINITY);
                await_steps(run, steps_done() + 5);  // it goes on by itself
            }
            if (kind < data_cut || kind == disk_full) {
                const int number = signals[kind % signals.size()];
                kill(run.rank(rank), number);
                status = number == SIGINT || number == SIGUSR1 ? 0 : 128 + number;
            }
            const Outcome outcome = run.finish();
            REQUIRE_MESSAGE(outcome.status == status, outcome.errors);
            REQUIRE_MESSAGE(checkpoint_steps(out).at(0) == steps_done(), outcome.errors);
            CHECK(read_file(out / "metrics.jsonl").starts_with(before));
        }
        check_resumes_as_unbroken(ranks);
    }
}

TEST_CASE_FIXTURE(SmallRun, "rescue: a bad line can be corrected, in any order of samples and kind of file") {
    const auto file_with = [&](const std::string& bad, bool array) {
        std::string text;
        for (int i = 0; i < 2400; i++)
            text += (i == 0 ? "" : array ? ",\n" : "\n") + (i == 2399 ? bad : fmt::format(R"({{"text": "{}"}})", i));
        return scratch.write("data.json", array ? "[\n" + text + "\n]" : text);
    };
    // With this seed the last record is not among those that are checked at the start.
    for (const auto& [flags, array] : {std::pair{"--no-shuffle", true}, {"--seed 15", false}}) {
        fs::remove_all(out);
        const Words train =
            words(flags + std::string(" --batch-size 400 --steps 6"), out, file_with(R"({"text": 1})", array));
        check_refused(train, {"data.json:240", "No step is lost", "model-after-step-5"});
        file_with(R"({"text": "corrected"})", array);
        check_mentions(succeed(train + Words{"--resume"}).errors, {"resuming after step 5"});
    }
}

TEST_CASE_FIXTURE(SmallRun,
                  "rescue: an overflow keeps the steps before it, and the checkpoint from before they diverged") {
    succeed(words("--steps 2 --resume"));
    const Outcome outcome = attempt(words("--steps 9 --resume --keep 1 --lr 1e9 --weight-decay 1e9"), 2);
    CHECK(outcome.status == 1);
    check_mentions(outcome.errors, {"not finite", "No step is lost"});
    REQUIRE(steps_done() > 2);
    CHECK(checkpoint_steps(out) == std::vector<int64_t>{steps_done(), 2});
    CHECK(Manifest::read(checkpoint(steps_done())).data.place == 3 * steps_done());
}

TEST_CASE_FIXTURE(SmallRun, "rescue: evaluation comes back with its data") {
    const std::string whole = read_file(kept / "data.jsonl");
    const fs::path held = scratch.write("held.jsonl", whole);
    LiveRun run(words(endless + "--eval-every 1") + Words{"--eval-data", held}, 2);
    await_steps(run, 1);
    fs::resize_file(held, 10);
    REQUIRE(run.await_words("has no eval loss"));
    write_file(held, whole);
    await_steps(run, steps_done() + 3);
    run.signal(SIGUSR1);
    CHECK(run.finish().status == 0);
    CHECK(read_lines(out / "metrics.jsonl").back().contains("eval_loss"));
}

TEST_CASE_FIXTURE(SmallRun, "rescue: a run is refused without room for its model, and needs none for checkpoints") {
    const auto room = [&](int bytes) {
        return wrapped_in(scratch, fmt::format("exec prlimit --fsize={} $program \"$@\"", bytes));
    };
    check_refused(words("--steps 2"), {"may need", "ulimit -f", "--save-dtype bf16"}, 1, room(40'000));
    CHECK_FALSE(fs::exists(out));
    check_mentions(succeed(words("--steps 2 --resume"), 1, room(100'000)).errors,
                   {"cannot save the checkpoint of step 2"});
    check_as_unbroken("--steps 2");
}

TEST_CASE_FIXTURE(SmallRun,
                  "rescue: the model waits for room, and with none for a checkpoint a stop saves the weights") {
    LiveRun run(words("--steps 150"), 2);
    await_steps(run, 1);
    run.limit_files(0, 4096);
    REQUIRE(run.await_words("Make room now"));
    run.limit_files(0, RLIM_INFINITY);
    CHECK(run.finish().status == 0);
    check_as_unbroken("--steps 150", 2);

    fs::remove_all(out);
    LiveRun stopped(words(endless));
    await_steps(stopped, 1);
    stopped.limit_files(0, 100'000);
    stopped.signal(SIGTERM);
    CHECK(stopped.finish().status == 1);
    CHECK(fs::exists(out / fmt::format("model-after-step-{}/model.safetensors", steps_done())));
}

TEST_CASE_FIXTURE(SmallRun, "rescue: a checkpoint that cannot be read now is neither absent nor damaged") {
    succeed(words("--steps 4 --save-every 2"));
    const std::string metrics = read_file(out / "metrics.jsonl");
    // A link into a disk that is not mounted, which root cannot read either.
    for (const fs::path& path : {out / "checkpoints", checkpoint(4), checkpoint(4) / manifest_file,
                                 checkpoint(4) / "rank-00000.safetensors"}) {
        fs::rename(path, scratch / "away");
        fs::create_symlink(scratch / "unmounted", path);
        check_refused(words("--steps 5 --resume"), {path, "cannot "});
        CHECK(attempt({"export", "--checkpoint", out, "--out", scratch / "export"}).status == 2);
        fs::remove(path);
        fs::rename(scratch / "away", path);
    }
    check_mentions(succeed(words("--steps 5 --resume")).errors, {"resuming after step 4"});
    CHECK(read_file(out / "metrics.jsonl").starts_with(metrics));
}

}  // namespace titanite::test
