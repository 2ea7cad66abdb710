// Checkpoints: which are kept, and resuming them in any layout.
#include "core/checksum.h"
#include "core/random.h"
#include "tests/commands/train/small_run.h"

namespace titanite::test {
namespace {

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
    check_refused(words("--steps 1 --resume"), {"would replace", out / "model"});
    fs::remove_all(out / "model");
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
    check_changed(data, read_file(data).find("Marble"), "samples that were trained on");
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
    CHECK(names_in(out) == Names{".lock", ".saved", "checkpoints", "config.toml", "metrics.jsonl", "model",
                                 "report.html", "tensorboard"});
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

TEST_CASE_FIXTURE(SmallRun, "checkpoint: a run of release 0.1.0 goes on from its config, and exports") {
    const std::vector<Json> expected = read_lines(scratch.copy(fixture("run-0.1.0"), "run") / "metrics.jsonl");
    const Words model{"--model", kept / "model"}, config{"--config", out / "config.toml"};
    const Words train = Words{"train", "--resume", "--out", out} + config + model;
    const fs::path edited = scratch.copy(kept / "data.jsonl", "edited.jsonl");
    flip_bit(edited, 12);
    check_refused(train + Words{"--data", edited}, {"data files: the content differs"});
    check_mentions(succeed(train + Words{"--data", kept / "data.jsonl"}).errors, {"resuming after step 2"});
    const std::vector<Json> steps = read_lines(out / "metrics.jsonl");
    REQUIRE(steps.size() == 4);
    for (const char* key : {"loss", "grad_norm", "eval_loss"})
        CHECK(steps[3][key].get<double>() == doctest::Approx(expected[3][key].get<double>()));

    succeed(Words{"export", "--checkpoint", checkpoint(2), "--out", scratch / "export"} + model);
    CHECK(loss_of(config + Words{"--model", scratch / "export"}) ==
          doctest::Approx(expected[1]["eval_loss"].get<double>()));
}

}  // namespace titanite::test
