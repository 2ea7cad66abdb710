// Flags, config files, and what a run writes.
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

struct LlamaRun {
    ReferenceCase reference{"llama"};
    Scratch scratch;
    Words train = reference.words("train") + Words{"--out", scratch / "run"};
};

}  // namespace

TEST_CASE("command line: every command has help with an example") {
    for (const std::string command : {"train", "eval", "generate", "inspect", "new"}) {
        check_mentions(succeed({command, "--help"}).out, {"--model", "Example:", "titanite " + command + " --model"});
    }
    check_refused({}, {"a command is needed", "generate"});
    check_refused({"trian"}, {"trian", "Did you mean train?"});
}

TEST_CASE_FIXTURE(LlamaRun, "command line: a wrong flag is named") {
    check_refused(train + Words{"--stepz", "3"}, {"--stepz", "Did you mean --steps?", "train --help"}, 2);
    check_refused(train + Words{"--batch_size=3"}, {"Did you mean --batch-size?"});
    check_refused(train + Words{"-epochs", "3"}, {"Did you mean --epochs?"});
    check_refused(train + Words{"--unheard-of"}, {"--unheard-of is not a flag of this command.\n"});
    check_refused(train + Words{"--steps", "0"}, {"--steps must be a whole number from 1"});
    check_refused(train + Words{"--steps", "1.5"}, {"--steps"});
    check_refused(train + Words{"--lr", "nan"}, {"--lr"});
    check_refused(train + Words{"--dtype", "fp16"}, {"--dtype", "fp32, bf16"});
    check_refused(train + Words{"--steps", "2", "--epochs", "2"}, {"--steps and --epochs"});
    check_refused(train + Words{"--fsdp", "3"}, {"--fsdp 3"}, 2);
    check_refused(train + Words{"--device", "cuda"}, {"CUDA"});
    check_refused(train + Words{"--data", scratch / "absent.jsonl"}, {"absent.jsonl"});
    check_refused(train + Words{"--model", "tiny-vl"}, {"titanite new"});
    check_refused(reference.words("train"), {"needs --out"});
    check_refused({"new", "--model", "huge", "--out", scratch / "new"}, {"qwen3-vl-2b"});
}

TEST_CASE_FIXTURE(LlamaRun,
                  "command line: a chat for a model without a template names --chat-format, which is then remembered") {
    const fs::path chat = scratch.write(
        "chat.jsonl", R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})");
    check_refused(train + Words{"--data", chat, "--bad-samples", "skip"}, {"--chat-format"});
    succeed(train + Words{"--data", chat, "--chat-format", "llama3"});
    const auto tokens = [&](const Words& model) {
        return succeed(Words{"inspect", "--json", "--data", chat} + model).out;
    };
    CHECK(tokens({"--model", scratch / "run/model"}) ==
          tokens({"--model", reference.folder / "model", "--chat-format", "llama3"}));
}

TEST_CASE_FIXTURE(LlamaRun, "command line: tasks that MPI does not join are an error") {
    const Outcome outcome = attempt(train, 1, {"SLURM_STEP_ID=0", "SLURM_PROCID=0", "SLURM_NTASKS=4"});
    CHECK(outcome.status == 2);
    check_mentions(outcome.errors, {"4 tasks", "srun --mpi=pmix"});
    succeed(train, 1, {"SLURM_PROCID=0", "SLURM_NTASKS=4"});  // a batch script's own process
}

TEST_CASE_FIXTURE(LlamaRun, "config file: a run's own repeats it bit for bit, and its folder is not reused") {
    const fs::path odd_name = scratch.copy(reference.folder / "data.jsonl", "dätä \"1\" \\ #.jsonl");
    succeed(train + Words{"--data", odd_name, "--steps", "5", "--batch-size", "3", "--seed", "9", "--lr", "0.0123"});
    check_refused({"train", "--config", scratch / "run/config.toml"}, {"already holds a run"}, 2);
    succeed({"train", "--config", scratch / "run/config.toml", "--out", scratch / "again"});
    CHECK((read_weights(scratch / "again/model") == read_weights(scratch / "run/model")));
    CHECK((read_weights(scratch / "again/model") != read_weights(reference.folder / "model")));
    succeed({"eval", "--config", scratch / "run/config.toml", "--model", scratch / "run/model"});
}

TEST_CASE_FIXTURE(LlamaRun, "config file: read as people save it, under the command line") {
    const fs::path config = scratch.write("my.toml",
                                          "\xef\xbb\xbf# mine\r\nbatch_size = 16  # samples\r\nsteps = 1_000\r\nlr = "
                                          "1\r\nno-shuffle = true\r\nlr-schedule = 'constant'");
    succeed(train + Words{"--config", config, "--epochs", "1", "--lr", "0.5"});
    const std::vector<Json> steps = read_lines(scratch / "run/metrics.jsonl");
    REQUIRE(steps.size() == 2);
    CHECK(steps[0]["tokens"] == 528 + 493);
    CHECK(steps[1]["lr"] == 0.5);

    const auto refused = [&](const std::string& text, const std::string& part) {
        check_refused(train + Words{"--config", scratch.write("bad.toml", text)}, {"bad.toml:2: ", part});
    };
    refused("steps = 1\nstepz = 2", "stepz is not a flag");
    refused("steps = 1\nwieght_decay = 0", "Did you mean weight-decay?");
    refused("steps = 1\nlr = \"fast\"", "lr must be a number");
    refused("steps = 1\ndtype = bf16", "not valid TOML");
    refused("steps = 1\nlr = [1, 2]", "one value");
}

TEST_CASE_FIXTURE(LlamaRun, "metrics: a line a step, with each rank's share") {
    const Outcome outcome = succeed(reference.train_words(scratch / "run"), 2);
    CHECK(outcome.out.empty());
    CHECK(outcome.errors.find('\r') == std::string::npos);
    check_mentions(outcome.errors, {"step 4/4  loss ", " tokens/s  0:00 left\n"});

    int64_t matrices = 0, vectors = 0;
    for (const auto& entry : read_weights(reference.folder / "model"))
        (entry.second.shape.size() > 1 ? matrices : vectors) += std::ssize(entry.second.values);
    for (const Json& step : read_lines(scratch / "run/metrics.jsonl")) {
        REQUIRE(step["ranks"].size() == 2);
        const auto total = [&](const char* key) {
            return step["ranks"][0].at(key).get<double>() + step["ranks"][1].at(key).get<double>();
        };
        CHECK(total("tokens") == step["tokens"]);
        CHECK(total("parameter_bytes") == 4 * (matrices + 2 * vectors));
        CHECK(total("compute_seconds") + total("wait_seconds") + total("data_seconds") > 0);
        CHECK(total("data_bytes") >= fs::file_size(reference.folder / "data.jsonl"));
        CHECK(step["tokens_per_s"] == step["tokens"].get<double>() / step["seconds"].get<double>());
        CHECK(step.at("mfu").is_null());
    }
}

TEST_CASE("new: a vision model gets a template that has images") {
    const Scratch scratch;
    const fs::path text_only = scratch.copy(fixture("qwen3/model"), "text");
    patch_json(text_only / "tokenizer_config.json", R"({"chat_template": null})");
    succeed({"new", "--model", "tiny-vl", "--tokenizer", text_only, "--out", scratch / "new"});
    check_mentions(succeed({"inspect", "--model", scratch / "new", "--data", fixture("vl-dense/data.jsonl")}).out,
                   {"<|image_pad|>×"});
}

TEST_CASE("new: takes another tokenizer, and leaves nothing behind when it cannot") {
    const Scratch scratch;
    const ReferenceCase reference("vl-dense");
    check_refused({"new", "--model", "tiny-vl", "--tokenizer", fixture("llama/model"), "--out", scratch / "new"},
                  {"<|image_pad|>"});
    succeed({"new", "--model", "tiny-vl", "--tokenizer", reference.folder / "model", "--out", scratch / "new"});
    const Json config = read_json(scratch / "new/config.json");
    CHECK(config["image_token_id"] == 500);
    CHECK(config["text_config"]["vocab_size"] == 512);
    check_refused({"new", "--model", "tiny-text", "--out", scratch / "new"}, {"already holds files"});
    check_mentions(succeed(reference.words("inspect") + Words{"--model", scratch / "new"}).out,
                   {"<|image_pad|>×", "⟦", "32 samples"});
}

}  // namespace titanite::test
