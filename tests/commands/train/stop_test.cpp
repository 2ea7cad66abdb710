// What happens to a run that is asked to stop, or that fails.
#include "commands/flags/flags.h"
#include "parallel/comm/watchdog.h"
#include "tests/commands/train/small_run.h"

namespace titanite::test {
namespace {

void check_one_error(const Outcome& outcome, std::initializer_list<std::string> parts) {
    CHECK_MESSAGE(outcome.status == 1, outcome.errors);
    CHECK_MESSAGE(outcome.errors.find("error: ") == outcome.errors.rfind("error: "), outcome.errors);
    check_mentions(outcome.errors, parts);
}

}  // namespace

TEST_CASE_FIXTURE(SmallRun, "stop: SIGUSR1 and Ctrl-C save and end cleanly") {
    for (const auto& [ranks, signal] : {std::pair{1, SIGINT}, {1, SIGUSR1}, {2, SIGUSR1}}) {
        fs::remove_all(out);
        LiveRun run(words(endless), ranks);
        run.await([&] { return !peek(out / "metrics.jsonl").empty(); });
        run.signal(signal);
        const Outcome outcome = run.finish();
        REQUIRE_MESSAGE(outcome.status == 0, outcome.errors);
        CHECK(checkpoint_steps(out) == std::vector{std::ssize(numbers_of(out))});
        check_resumes_as_unbroken(ranks);
    }
}

TEST_CASE("stop: times are read in seconds, with units, or as Slurm writes them") {
    Settings settings;
    const std::vector<Flag> flags = flags_of(settings);
    const Flag& flag = *std::ranges::find(flags, "time-limit", &Flag::name);
    for (const auto& [word, seconds] : {std::pair{"90", 90.0},
                                        {".5s", 0.5},
                                        {"30m", 1800},
                                        {"1.5h", 5400},
                                        {"2d", 172800},
                                        {"1:30", 90},
                                        {"3:50:00", 13800},
                                        {"1-00:00:01", 86401}}) {
        flag.set({word}, "here");
        CHECK(settings.run.time_limit == seconds);
    }
    for (const char* word : {"", "h", "-1", "4 h", "1h30", "N", "nan", "1::2", "1e99"})
        check_mentions(input_error([&] { flag.set({word}, "here"); }), {"here must be a time"});
}

TEST_CASE_FIXTURE(SmallRun, "stop: the Slurm example requeues until the run has finished, and not after a failure") {
    for (const auto& [name, text] : {std::pair{"srun", "while [ \"${1#--}\" != \"$1\" ]; do shift; done; exec \"$@\""},
                                     {"scontrol", "echo \"$@\" >> \"$0.log\""}})
        fs::permissions(scratch.write(name, fmt::format("#!/bin/sh\n{}\n", text)), fs::perms::owner_all);
    const auto job = [&](const std::string& flags) {
        const Words train = words(flags + " --device cpu --time-limit 0");
        const Words script{"PATH=" + scratch.path().string() + ":" + std::getenv("PATH"), "SLURM_JOB_ID=7",
                           "TITANITE=" + program_path(), "scripts/train.sbatch", out};
        return attempt(script + Words(train.begin() + 1, train.end()), 1, {"TITANITE=env"}).status;
    };
    CHECK(job("--steps 3") == 0);
    CHECK(job("--steps 3 --batch-size 4") == 2);
    for (int i = 0; i < 3; i++) CHECK(job("--steps 3") == 0);
    CHECK(peek(scratch / "scontrol.log") == "requeue 7\nrequeue 7\n");
    check_as_unbroken("--steps 3");
}

TEST_CASE_FIXTURE(SmallRun, "failure: two live runs cannot share a folder") {
    LiveRun run(words(endless + "--save-every 1"));
    run.await_path(checkpoint(1));
    run.signal(SIGSTOP);
    check_refused(words(endless + "--resume"), {"in use by another run"});
}

TEST_CASE_FIXTURE(SmallRun, "failure: a folder that only rank 0 sees is found out at the start") {
    const auto in_own_folders = [](const Scratch& hosts) {
        return wrapped_in(hosts,
                          fmt::format("exec $program \"$@\" --out {}/$OMPI_COMM_WORLD_RANK", hosts.path().string()));
    };
    LiveRun run(words(endless), 2,
                in_own_folders(scratch));  // beside the other, since each waits for the folder to show
    const Scratch other;
    check_refused(words("--steps 2 --save-every 1"), {"rank 1 does not see it"}, 2, in_own_folders(other));
    run.await([&] { return !peek(scratch / "0/metrics.jsonl").empty(); });
    run.signal(SIGUSR1);
    check_mentions(run.finish().errors, {"warning: ", "cannot be resumed", "The weights so far are in"});
}

TEST_CASE_FIXTURE(SmallRun, "failure: a killed rank ends the job, and it resumes") {
    LiveRun run(words(endless + "--save-every 1"), 3);
    run.await_path(checkpoint(3));
    kill(run.rank(1), SIGKILL);
    CHECK(run.finish().status != 0);
    check_resumes_as_unbroken(3);
}

TEST_CASE_FIXTURE(SmallRun, "failure: a stopped rank is named, with the collective and the group") {
    for (const auto& [flags, stopped] : {std::pair{"--pp 2 --place embedding=1", 2}, {"--save-every 1", 0}}) {
        check_one_error(hang(words(endless + flags), out, 3, stopped),
                        {" is in ", "the group of ranks ", "--timeout",
                         fmt::format("waiting for rank {}, from which there is no answer", stopped)});
    }
}

TEST_CASE("failure: the report of a hang starts from its cause") {
    const auto waiting = [](std::vector<int> group, std::vector<int> awaited) {
        return RankState{9, Wait{"all_gather", std::move(group), std::move(awaited)}};
    };
    CHECK(describe_hang({waiting({0, 1}, {1}), waiting({1, 2, 3}, {2, 3}), waiting({}, {0}), RankState()})
              .starts_with("rank 1 is in all_gather with the group of ranks 1-3, waiting for rank 3, alive"));
    check_mentions(describe_hang({waiting({0, 2}, {2}), RankState(), waiting({}, {0})}),
                   {"each other", "ranks 0,2, waiting for rank 2", "ranks 0-2, waiting for rank 0"});
}

TEST_CASE_FIXTURE(SmallRun, "failure: a full disk leaves earlier checkpoints intact, and says so") {
    LiveRun run(words(endless + "--save-every 1 --keep 1"), 2);
    run.await([&] { return !checkpoint_steps(out).empty(); });
    run.limit_files(1, 4096);
    const Outcome outcome = run.finish();
    check_one_error(outcome, {"cannot save the checkpoint", "rank-00001.safetensors: cannot write it", "intact",
                              "model-after-step-", checkpoint(checkpoint_steps(out).at(0))});
    check_resumes_as_unbroken(2);
}

}  // namespace titanite::test
