// Checkpoints: resuming them in any layout, exporting them, and what happens to a run that is stopped or fails.
#include <sys/resource.h>

#include <set>

#include "commands/flags.h"
#include "commands/train/run_folder.h"
#include "core/checksum.h"
#include "core/random.h"
#include "parallel/watchdog.h"
#include "tests/runs/live_run.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

using Names = std::set<std::string>;

Names names_in(const fs::path& folder) {
    Names names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
    return names;
}

// All that does not depend on the clock.
std::vector<Json> numbers_of(const fs::path& out) {
    std::vector<Json> steps;
    for (const Json& line : read_lines(out / "metrics.jsonl"))
        steps.push_back({line["step"], line["loss"], line["grad_norm"], line["lr"], line["tokens"]});
    return steps;
}

void check_same_run(const fs::path& a, const fs::path& b) {
    CHECK(numbers_of(a) == numbers_of(b));
    CHECK((read_weights(a / "model") == read_weights(b / "model")));
}

void check_one_error(const Outcome& outcome, std::initializer_list<std::string> parts) {
    CHECK_MESSAGE(outcome.status == 1, outcome.errors);
    CHECK_MESSAGE(outcome.errors.find("error: ") == outcome.errors.rfind("error: "), outcome.errors);
    check_mentions(outcome.errors, parts);
}

void flip_bit(const fs::path& path, size_t place) {
    std::string content = read_file(path);
    content.at(place) ^= 1;
    write_file(path, content);
}

// Shuffled, on a cosine schedule, with batches that straddle the epochs. The model takes a millisecond a step.
struct SmallRun {
    const fs::path kept = fixture("checkpoint-v1");
    Scratch scratch;
    const fs::path out = scratch / "run";

    Words words(const std::string& flags, const fs::path& folder = {}, const fs::path& data = {}) const {
        return Words{"train",
                     "--model",
                     kept / "model",
                     "--data",
                     data.empty() ? kept / "data.jsonl" : data,
                     "--out",
                     folder.empty() ? out : folder} +
               words_of("--batch-size 3 --lr 0.01 --adam-eps 1e-4 --warmup-steps 1 --seed 5 --threads 1 " + flags);
    }
    fs::path checkpoint(int64_t step) const { return checkpoint_path(out, step); }

    void check_as_unbroken(const std::string& flags, int ranks = 1) const {
        const Scratch other;
        succeed(words(flags, other / "run"), ranks);
        check_same_run(out, other / "run");
    }

    // Of a run without an end, as far as its newest checkpoint and two steps more.
    void check_resumes_as_unbroken(int ranks) const {
        const std::string flags = fmt::format("--lr-schedule constant --steps {}", checkpoint_steps(out).at(0) + 2);
        const Outcome outcome = succeed(words(flags + " --resume"), ranks);
        CHECK_MESSAGE(outcome.errors.find("damaged") == std::string::npos, outcome.errors);
        check_as_unbroken(flags, ranks);
    }
};

const std::string endless = "--lr-schedule constant --steps 1000000000 ";

struct Layout {
    int ranks;
    std::string flags;
    Words environment;
};

void check_pair(const std::string& name, const Layout& first, const Layout& second) {
    INFO(name, ": ", first.flags, " on ", first.ranks, ", then ", second.flags, " on ", second.ranks);
    const ReferenceCase reference(name);
    const Scratch scratch;
    const Words train = reference.train_words(scratch / "run");
    succeed(train + words_of(first.flags + " --steps 2 --save-every 2"), first.ranks, first.environment);
    const Outcome outcome = succeed(train + words_of(second.flags + " --resume"), second.ranks, second.environment);
    check_mentions(outcome.errors, {"resuming after step 2"});
    reference.check_run(scratch / "run", false);
}

}  // namespace

TEST_CASE("resume: in another layout, after 2 steps of the reference cases") {
    check_pair("llama", {1, ""}, {3, ""});
    check_pair("qwen3", {4, "--dp 2 --fsdp 2"}, {2, "--tp 2"});
    check_pair("qwen3", {3, "--pp 3"}, {4, "--cp 2 --tp 2 --replicate-below 1GB"});
    check_pair("qwen3-moe", {3, "--tp 3 --ep 3"}, {4, "--pp 2 --ep 2 --pp-schedule zbv"});
    check_pair("vl-dense", {4, "--tp 2 --vision-tp 4"}, {4, "--pp 2 --pp-schedule interleaved"});
    check_pair("vl-dense", {2, "--cp 2 --shard *"}, {1, ""});
    check_pair("vl-moe", {3, ""}, {4, "--ep 4 --tp 4 --vision-tp 2"});
    check_pair("vl-odd", {2, "--dp 2"}, {3, "--cp 3"});
    check_pair("vl-dense", {4, "--place embedding=3,1 vision=0"}, {4, "--place vision=1,2 decoder=3,0 --pp 2"});
    check_pair("qwen3", {2, "--tp 2"}, {4, "--place embedding=0-2"});
}

TEST_CASE_FIXTURE(SmallRun, "resume: bit for bit in the same layout, however the run was stopped") {
    for (const auto& [ranks, flags] : {std::pair{1, "--dtype bf16 --epochs 2"}, {3, "--steps 3"}}) {
        fs::remove_all(out);
        int parts = 0;
        do {
            REQUIRE(++parts <= 5);
            succeed(words(flags + std::string(" --resume --time-limit 0")), ranks);
            CHECK(fs::exists(out / "model") != fs::exists(out / "unfinished"));
        } while (!fs::exists(out / "model"));
        CHECK(parts == (ranks == 1 ? 5 : 3));
        check_as_unbroken(flags, ranks);
    }
}

TEST_CASE_FIXTURE(SmallRun, "resume: 50 kills at random moments change nothing") {
    const std::string flags = "--steps 400";
    const Words train = words(flags + " --resume --save-every 2 --keep 2");
    const Random random(1, "kills");
    int in_saves = 0;
    for (int kill = 0; kill < 50; kill++) {
        // Moments are counted from something that the run does, so that they fall alike on a slow machine.
        const std::vector<int64_t> steps = checkpoint_steps(out);
        const int64_t next = (steps.empty() ? 0 : steps[0]) + 2;
        const fs::path partial = out / fmt::format("checkpoints/.step-{}.partial", next + 2);
        LiveRun run(train);
        const uint64_t kind = random.bits(2 * kill) % 5;  // starting up, after a save, or within one
        if (kind > 0)
            run.await([&] {
                return fs::exists(kind < 3 ? checkpoint(next) : partial) ||
                       checkpoint_steps(out) > std::vector{next + 2};
            });
        std::this_thread::sleep_for(
            std::chrono::duration<double>(random.uniform(2 * kill + 1) * (kind == 0 ? 0.05 : 0.003)));
        run.signal(SIGKILL);
        const Outcome outcome = run.finish();
        REQUIRE_MESSAGE(outcome.status == -1, outcome.errors);
        CHECK_MESSAGE(outcome.errors.find("damaged") == std::string::npos, outcome.errors);
        if (fs::exists(out / "checkpoints") && names_in(out / "checkpoints").size() > checkpoint_steps(out).size())
            in_saves++;
    }
    CHECK(in_saves >= 5);
    succeed(words(flags + " --resume --keep 2"));
    CHECK(names_in(out / "checkpoints").size() == 2);
    check_as_unbroken(flags);
}

TEST_CASE_FIXTURE(SmallRun, "resume: a damaged checkpoint is named, skipped and set aside") {
    succeed(words("--steps 7 --save-every 1"), 2);
    fs::rename(out / "model", scratch / "model");
    const fs::path cut = checkpoint(7) / "rank-00001.safetensors", flipped = checkpoint(6) / "rank-00000.safetensors";
    const fs::path manifest = checkpoint(5) / manifest_file, lost = checkpoint(4) / "tokenizer.json";
    fs::resize_file(cut, fs::file_size(cut) - 1);
    flip_bit(flipped, fs::file_size(flipped) - 100);
    flip_bit(manifest, read_file(manifest).find("1,"));  // the version
    fs::remove(lost);
    const fs::path misnamed = scratch.copy(checkpoint(1), "run/checkpoints/step-8");
    check_refused({"export", "--checkpoint", checkpoint(6), "--out", scratch / "export"}, {flipped, "damaged"});
    CHECK_FALSE(fs::exists(scratch / "export"));

    const Outcome outcome = succeed(words("--steps 7 --resume --keep 2"), 2);
    check_mentions(outcome.errors, {"warning: ", cut, flipped, manifest, lost, misnamed, "resuming after step 3"});
    CHECK((read_weights(out / "model") == read_weights(scratch / "model")));
    CHECK(numbers_of(out).size() == 7);
    CHECK(names_in(out / "checkpoints") ==
          Names{"step-3", "step-7", "damaged-4", "damaged-5", "damaged-6", "damaged-7", "damaged-8"});

    // With none whole the run starts over, and what it had written is kept.
    const std::string metrics = read_file(out / "metrics.jsonl");
    for (const int step : {3, 7}) fs::remove(checkpoint(step) / "tokenizer.json");
    check_mentions(succeed(words("--steps 1 --resume")).errors, {"starts at step 1"});
    CHECK(read_file(out / "metrics-to-damaged-7.jsonl") == metrics);
}

TEST_CASE_FIXTURE(SmallRun, "resume: refuses another model, data set or batch, and changes nothing") {
    succeed(words("--steps 2 --save-every 2"));
    const std::string metrics = read_file(out / "metrics.jsonl");
    const std::string flags = "--steps 3 --resume ";
    check_refused(words("--steps 3"), {"already holds a run", "--resume"});
    check_refused(words(flags + "--batch-size 4 --no-shuffle"), {"--batch-size: was 3, is 4", "--no-shuffle"}, 2);
    check_refused(words(flags, checkpoint(2)), {"this is a checkpoint"});
    check_refused(words(flags + "--steps 1"), {"past the end", "--steps"});
    check_refused(words(flags + "--init scratch"), {"--init: was pretrained, is scratch"});

    const fs::path data = scratch.copy(kept / "data.jsonl", "moved.jsonl"),
                   model = scratch.copy(kept / "model", "moved");
    const Words moved = words(flags, out, data) + Words{"--model", model};
    const auto check_changed = [&](const fs::path& path, size_t place, const std::string& part) {
        flip_bit(path, place);
        check_refused(moved, {part + ": the content differs"});
        flip_bit(path, place);
    };
    check_changed(data, 12, "data files");
    check_changed(model / "model.safetensors", fs::file_size(model / "model.safetensors") - 4, "model weights");
    check_changed(model / "config.json", read_file(model / "config.json").find("1e-06") + 4, "config.json");
    check_refused(words(flags) + Words{"--data", data}, {"data samples: was 7, is 14"});
    CHECK(read_file(out / "metrics.jsonl") == metrics);

    // A later version's checkpoint is not damaged, and must not be passed over.
    const fs::path newer = scratch.copy(checkpoint(2), "run/checkpoints/step-3") / manifest_file;
    const std::string text = "{\"version\": 2";
    write_file(newer, text + ",\n  \"crc32\": \"" + Checksum().add(text).text() + "\"\n}\n");
    check_refused(moved, {newer, "version 2"});
    fs::remove_all(checkpoint(3));

    scratch.write("moved/README.md", "a model card");
    check_mentions(succeed(moved + Words{"--lr", "0.02"}).errors, {"--lr: was 0.01, is 0.02", "--steps: was 2, is 3"});
    CHECK(numbers_of(out).size() == 3);
}

TEST_CASE_FIXTURE(SmallRun, "resume: a finished run stays as it is, or is made longer") {
    succeed(words("--epochs 1 --resume"));  // 3, 3 and 1 samples
    CHECK(names_in(out / "checkpoints") == Names{"step-3"});
    check_mentions(succeed({"train", "--config", out / "config.toml", "--resume"}).errors, {"resuming after step 3"});
    check_as_unbroken("--epochs 1");

    const WeightMap before = read_weights(out / "model");
    succeed(words("--epochs 2 --resume"));
    const std::vector<Json> steps = read_lines(out / "metrics.jsonl");
    REQUIRE(steps.size() == 6);
    CHECK(steps[5]["lr"] > 0);
    CHECK((read_weights(out / "model") != before));
    CHECK(names_in(out) == Names{".lock", "checkpoints", "config.toml", "metrics.jsonl", "model", "tensorboard"});
}

TEST_CASE_FIXTURE(SmallRun, "resume: skipped samples are listed once, and a late bad sample can be skipped") {
    const std::string good = read_file(kept / "data.jsonl");
    const fs::path dirty = scratch.write("dirty.jsonl", "oops\n" + good + "[]\n");
    const std::string flags = "--lr-schedule constant --bad-samples skip ";
    for (const char* more : {"--steps 1 --save-every 1", "--steps 3 --resume", "--steps 8 --resume"})
        succeed(words(flags + more, out, dirty));
    succeed(words(flags + "--steps 8", scratch / "unbroken", dirty));
    check_same_run(out, scratch / "unbroken");
    CHECK(read_file(out / "skipped.jsonl") == read_file(scratch / "unbroken/skipped.jsonl"));

    std::string many;
    for (int i = 0; i < 2100; i++) many += "{\"text\": \"a\"}\n";
    const Words late = words("--no-shuffle --batch-size 1050 --steps 3", scratch / "late",
                             scratch.write("late.jsonl", many + "oops\n"));
    check_refused(late, {"late.jsonl:2101", "--resume"});
    check_mentions(succeed(late + words_of("--resume --bad-samples skip")).errors, {"resuming after step 2"});
}

TEST_CASE_FIXTURE(SmallRun, "checkpoint: which are kept, and one that has no room for a copy") {
    succeed(words("--steps 7 --micro-tokens 1 --save-every 3 --save-interval 1e-9"));
    CHECK(names_in(out / "checkpoints") == Names{"step-3", "step-4", "step-5", "step-6", "step-7"});

    const double tight = read_lines(out / "metrics.jsonl").back()["ranks"][0]["peak_bytes"].get<double>() +
                         1.9 * static_cast<double>(fs::file_size(checkpoint(7) / "rank-00000.safetensors"));
    succeed(words(fmt::format("--steps 7 --micro-tokens 1 --save-every 2 --keep 1 --max-memory {}", tight / (1 << 30)),
                  scratch / "tight"));
    CHECK(names_in(scratch / "tight/checkpoints") == Names{"step-7"});
    CHECK((read_weights(scratch / "tight/checkpoints/step-7") == read_weights(checkpoint(7))));

    succeed(words("--steps 2", scratch / "short"));
    CHECK_FALSE(fs::exists(scratch / "short/checkpoints"));
}

TEST_CASE_FIXTURE(SmallRun, "checkpoint: one of version 1 resumes and exports") {
    fs::create_directories(out / "checkpoints");
    scratch.copy(kept / "step-2", "run/checkpoints/step-2");
    check_mentions(succeed(words("--steps 4 --resume")).errors, {"resuming after step 2"});
    succeed({"export", "--checkpoint", kept / "step-2", "--out", scratch / "export"});

    // The same run from its start, to within another processor's rounding.
    succeed(words("--steps 4 --save-every 2", scratch / "anew"));
    succeed({"export", "--checkpoint", scratch / "anew/checkpoints/step-2", "--out", scratch / "anew/export"});
    for (const auto& [actual, expected] :
         {std::pair{out / "model", "anew/model"}, {scratch / "export", "anew/export"}}) {
        const WeightMap weights = read_weights(actual);
        float worst = 0;
        for (const auto& [name, tensor] : read_weights(scratch / expected)) {
            for (size_t i = 0; i < tensor.values.size(); i++)
                worst = std::max(worst, std::abs(tensor.values[i] - weights.at(name).values.at(i)));
        }
        CHECK(worst < 1e-4);  // a step moves a weight by about 1e-2
    }
}

TEST_CASE("export: gives the folder that the run saves, without the run's model") {
    for (const auto& [name, flags] : {std::pair{"vl-moe", "--tp 2 --ep 4 --max-pixels 4096"},
                                      {"qwen3-moe", "--pp 2"},
                                      {"vl-dense", "--init scratch --save-dtype fp32"}}) {
        INFO(std::string(name));
        const Scratch scratch;
        const fs::path model = scratch.copy(fixture(name) / "model", "input"), out = scratch / "run";
        scratch.write("input/manifest.json", "the model's own");
        succeed(ReferenceCase(name).words("train") + Words{"--model", model, "--out", out} +
                    words_of(flags + std::string(" --steps 1 --batch-size 2 --lr 0.01 --save-every 1")),
                4);
        fs::remove_all(model);
        succeed({"export", "--checkpoint", out, "--out", scratch / "a/export/"});
        REQUIRE(names_in(scratch / "a/export") == names_in(out / "model"));
        for (const std::string& file : names_in(out / "model"))
            CHECK_MESSAGE((read_file(scratch / "a/export" / file) == read_file(out / "model" / file)), file);
    }
}

TEST_CASE_FIXTURE(SmallRun, "export: wrong folders are named") {
    check_refused({"export", "--checkpoint", kept / "model", "--out", out}, {"step-100"});
    check_refused({"export", "--checkpoint", kept / "step-2", "--out", scratch.write("full/a", "").parent_path()},
                  {"already holds files"});
    check_refused({"export", "--checkpoint", kept / "step-2", "--out", scratch / "full/a/b"}, {"cannot create it"});
    check_refused({"generate", "--model", kept / "step-2", "--prompt", "a"}, {"titanite export"});
    fs::create_directory(out);
    succeed({"export", "--checkpoint", kept / "step-2", "--out", out, "--save-dtype", "bf16"});
    CHECK(read_weights(out).begin()->second.dtype == "BF16");
}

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
    Options options;
    const std::vector<Flag> flags = flags_of(options);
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
        CHECK(options.time_limit == seconds);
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
    const fs::path hosts =
        scratch.write("hosts", fmt::format("#!/bin/sh\nexec {} \"$@\" --device cpu --out {}$OMPI_COMM_WORLD_RANK\n",
                                           program_path(), out.string()));
    fs::permissions(hosts, fs::perms::owner_all);
    const Words apart{"TITANITE=" + hosts.string()};
    check_refused(words("--steps 2 --save-every 1"), {"rank 1 does not see it"}, 2, apart);
    check_mentions(succeed(words("--steps 2"), 2, apart).errors, {"warning: ", "cannot be resumed"});
    CHECK(fs::exists(scratch / "run0/model"));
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

// To a process, a limit on its files' size is a disk that is full.
TEST_CASE_FIXTURE(SmallRun, "failure: a full disk leaves earlier checkpoints intact, and says so") {
    LiveRun run(words(endless + "--save-every 1 --keep 1"), 2);
    run.await([&] { return !checkpoint_steps(out).empty(); });
    const rlimit limit{4096, 4096};
    REQUIRE(prlimit(run.rank(1), RLIMIT_FSIZE, &limit, nullptr) == 0);
    const Outcome outcome = run.finish();
    check_one_error(outcome, {"cannot save the checkpoint", "rank-00001.safetensors: cannot write it", "intact",
                              checkpoint(checkpoint_steps(out).at(0))});
    check_resumes_as_unbroken(2);
}

TEST_CASE("fingerprint: of large files is sampled, and of none depends on the name") {
    const Scratch scratch;
    std::vector<fs::path> files(512, scratch.write("a", std::string(1 << 20, 'a')));  // each gets 2 blocks of 64 KiB
    const std::string before = fingerprint(files);
    files[7] = scratch.copy(files[0], "b");
    flip_bit(files[7], 1 << 19);
    CHECK(fingerprint(files) == before);
    CHECK(fingerprint({files[7]}) != fingerprint({files[0]}));
    flip_bit(files[7], (1 << 20) - 1);
    CHECK(fingerprint(files) != before);
}

}  // namespace titanite::test
