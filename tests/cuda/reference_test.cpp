// The CUDA back end takes the same steps as transformers. Here it runs on the emulator.
#include <fmt/format.h>

#include <sstream>

#include "commands/setup/placement.h"
#include "tests/commands/train/live_run.h"
#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

// Every step and every final weight.
void check_whole(const std::string& name, int ranks, const Words& flags, const Words& settings = {}) {
    ReferenceCase(name).check_training(ranks, on_gpu + flags, emulated(settings));
}

// The second step's loss shows whether the first one's update was right.
void check_start(const std::string& name, int ranks, const Words& flags, const Words& settings = {}) {
    ReferenceCase(name).check_first_steps(2, ranks, on_gpu + flags, emulated(settings));
}

Words lines_of(const std::string& text) {
    std::istringstream stream(text);
    Words lines;
    for (std::string line; std::getline(stream, line);) lines.push_back(line);
    return lines;
}

// What --log-collectives says of one rank, in the words of the stand-in's log.
Words nccl_calls(const std::string& log, int rank, int ranks) {
    Words calls;
    for (std::string line : lines_of(log)) {
        if (!line.starts_with(fmt::format("rank {}: ", rank)) || line.ends_with("nothing to move")) continue;
        const size_t open = line.find('['), close = line.find(']');
        std::string call =
            fmt::format("{}:", fmt::join(parse_ranks(line.substr(open + 1, close - open - 1), ranks), ","));
        std::replace_if(
            line.begin(), line.end(), [](char letter) { return letter == '(' || letter == ')'; }, ' ');
        for (const std::string& word : words_of(line.substr(close + 2))) {
            if (word.starts_with("nccl") || std::isdigit(word[0]) != 0) call += " " + word;
        }
        calls.push_back(call);
    }
    return calls;
}

}  // namespace

TEST_CASE("gpu graph: the calls that reach NCCL are those of the plan and of the graph") {
    const Scratch scratch;
    const int ranks = 5;
    Words words = ReferenceCase("qwen3").train_words(scratch / "run") + on_gpu +
                  words_of("--steps 1 --batch-size 2 --tp 2 --place embedding=2 --no-check");
    succeed(words + Words{"--graph", scratch / "graph"}, ranks,
            emulated({"TITANITE_SIMT_NCCL_LOG=" + (scratch / "nccl-").string()}));
    words[0] = "plan";
    const Outcome planned =
        succeed(words + words_of("--ranks 5 --json --log-collectives --graph") + Words{scratch / "plan"});
    const Json real = read_lines(scratch / "run/metrics.jsonl")[0];

    for (int rank = 0; rank < ranks; rank++) {
        INFO("rank ", rank);
        CHECK(planned.json_lines()[0]["ranks"][rank]["peak_bytes"] == real["ranks"][rank]["peak_bytes"]);
        // Before the step, NCCL also connects the peers with a byte each. Then it gathers the replicated weights and
        // fills the tied head, as it does at the end.
        Words counted = lines_of(read_file(scratch / fmt::format("nccl-{}", rank)));
        REQUIRE(counted[0].starts_with("0,1,2,3,4: ncclSend 1 "));
        counted.erase(counted.begin());
        Words expected = nccl_calls(planned.errors, rank, ranks);
        REQUIRE(expected.size() > 4);
        const auto after_norm = std::find_if(expected.rbegin(), expected.rend(), [](const std::string& call) {
            return call.find("ncclAllReduce") != std::string::npos;
        });
        expected = Words(after_norm.base(), expected.end()) + expected;
        CHECK(fmt::to_string(fmt::join(counted, "\n")) == fmt::to_string(fmt::join(expected, "\n")));

        const std::string file = fmt::format("rank-{}.json", rank);
        std::array<Json, 2> graphs{read_json(scratch / "graph" / file)["nodes"],
                                   read_json(scratch / "plan" / file)["nodes"]};
        CHECK(graphs[0].back()["start"] > 0);
        for (Json& nodes : graphs) {
            for (Json& node : nodes) node.update({{"start", 0}, {"seconds", 0}});
        }
        CHECK(Json::diff(graphs[0], graphs[1]).dump().substr(0, 400) == "[]");
    }
}

TEST_CASE("gpu reference: fp32 on 1 rank") { check_whole("qwen3-moe", 1, {}); }

TEST_CASE("gpu reference: fp32 on 2 ranks, by NCCL, with streams in another order") {
    check_start("vl-odd", 2, {"--micro-tokens", "100"}, {"TITANITE_SIMT_SEED=1"});
}

TEST_CASE("gpu reference: bf16 with cuDNN's attention") {
    check_start("vl-moe", 2, {"--dtype", "bf16", "--attention", "cudnn"});
}

TEST_CASE("gpu reference: bf16 with our own attention, in the least shared memory") {
    check_start("vl-odd", 1, {"--dtype", "bf16", "--attention", "native"}, {"TITANITE_SIMT_ARCH=86"});
}

TEST_CASE("gpu reference: 3 ranks share a GPU through the host") {
    check_whole("qwen3-moe", 3, {"--transport", "mpi"}, {"TITANITE_SIMT_GPUS=1"});
}

TEST_CASE("gpu reference: a rank without samples makes the same calls") {
    const Scratch scratch;
    const auto losses = [&](const std::string& out, int ranks, const Words& flags) {
        succeed(ReferenceCase("vl-odd").train_words(scratch / out) + Words{"--batch-size", "1", "--steps", "2"} + flags,
                ranks, emulated());
        return read_lines(scratch / out / "metrics.jsonl");
    };
    const std::vector<Json> expected = losses("cpu", 1, {}), actual = losses("gpu", 2, on_gpu);
    CHECK(actual[1]["ranks"][1]["tokens"] == 0);
    for (const char* key : {"loss", "grad_norm"})
        CHECK(actual[1][key].get<double>() == doctest::Approx(expected[1][key].get<double>()).epsilon(1e-5));
}

TEST_CASE("gpu reference: --deterministic repeats bit for bit, whatever the order of threads and streams") {
    const Scratch scratch;
    const auto weights = [&](const std::string& out, const Words& flags, const std::string& seed) {
        succeed(ReferenceCase("qwen3-moe").train_words(scratch / out) + on_gpu + Words{"--steps", "1"} + flags, 3,
                emulated({"TITANITE_SIMT_SEED=" + seed}));
        return read_weights(scratch / out / "model");
    };
    const Words bf16{"--dtype", "bf16"};
    const WeightMap first = weights("first", bf16 + Words{"--deterministic"}, "1");
    CHECK(first == weights("second", bf16 + Words{"--deterministic"}, "2"));
    CHECK(first != weights("free", bf16 + Words{"--attention", "native"}, "2"));  // NCCL's own order of sums
}

TEST_CASE("gpu reference: layouts that cover every axis, by NCCL") {
    int seed = 0;
    const auto check = [&](const char* name, int ranks, const std::string& flags) {
        INFO(flags);
        // The check at the start has tests of its own.
        check_start(name, ranks, words_of(flags + " --no-check"), {fmt::format("TITANITE_SIMT_SEED={}", seed++)});
    };
    check("qwen3-moe", 4, "--dp 2 --fsdp 2");
    check("qwen3-moe", 3, "--tp 3 --ep 3");
    check("qwen3-moe", 3, "--cp 3 --recompute selective");
    check("qwen3-moe", 4, "--pp 2 --ep 2 --pp-schedule zbv");
    check("qwen3-moe", 4, "--pp 2 --pp-schedule interleaved --deterministic --fsdp-weights keep");
    check("qwen3-moe", 4, "--pp 4 --pp-schedule gpipe --recompute full");
    check("vl-odd", 3, "--pp 3");
    check("vl-moe", 8, "--tp 2 --cp 2 --pp 2 --ep 2 --vision-tp 4 --dtype bf16");
}

TEST_CASE("gpu reference: 4 ranks for the embedding and the ViT beside 12 for the decoder, by NCCL") {
    check_start("vl-dense", 16,
                words_of("--place embedding=0-15:4 vision=0-15:4 --pp 3 --tp 2 --dtype bf16 --no-check"),
                {"TITANITE_SIMT_GPUS=16"});
}

TEST_CASE("gpu resume: a checkpoint passes from the CPU to GPUs and back") {
    const ReferenceCase reference("qwen3-moe");
    const Scratch scratch;
    const Words train = reference.train_words(scratch / "run") + words_of("--resume --no-check");
    succeed(train + words_of("--time-limit 0"));
    succeed(train + on_gpu + words_of("--time-limit 0 --ep 2"), 2, emulated());
    check_mentions(succeed(train).errors, {"resuming after step 2"});
    reference.check_run(scratch / "run", false);
}

TEST_CASE("gpu resume: a stopped rank is named, and --deterministic goes on bit for bit") {
    const Scratch scratch;
    const fs::path kept = fixture("checkpoint-v1"), out = scratch / "run";
    const Words train = Words{"train", "--model", kept / "model", "--data", kept / "data.jsonl", "--out", out} +
                        on_gpu +
                        words_of(
                            "--dtype bf16 --deterministic --no-check --batch-size 2 --lr 0.01 --warmup-steps 0 "
                            "--lr-schedule constant");
    check_mentions(hang(train + words_of("--steps 1000000 --save-every 1"), out, 2, 1, emulated()).errors,
                   {"rank 0 is in ", "waiting for rank 1, from which there is no answer"});

    const Words steps{"--steps", std::to_string(read_lines(out / "metrics.jsonl").size() + 1)};
    check_mentions(succeed(train + steps + Words{"--resume"}, 2, emulated()).errors, {"resuming after step"});
    succeed(train + steps + Words{"--out", scratch / "unbroken"}, 2, emulated());
    CHECK((read_weights(out / "model") == read_weights(scratch / "unbroken/model")));
}

TEST_CASE("gpu reference: freezing and LoRA") {
    check_start("tuned/lora-q-v", 3, words_of("--tp 3 --no-check"));
    check_start("tuned/lora-odd", 1, words_of("--dtype bf16 --no-check"));
    check_start("tuned/only-head", 2, words_of("--no-check"));
}

TEST_CASE("gpu reference: generate gives the greedy answer") {
    const ReferenceCase reference("vl-odd");
    CHECK(succeed(reference.generate_words() + on_gpu + Words{"--dtype", "fp32"}, 1, emulated()).out ==
          reference.greedy_answer());
}

TEST_CASE("gpu reference: Qwen3.5, and a sliding window") {
    check_start("qwen35-moe-text", 2, words_of("--cp 2 --ep 2 --no-check"), {"TITANITE_SIMT_SEED=1"});
    for (const char* gpu : {"TITANITE_SIMT_ARCH=90", "TITANITE_SIMT_ARCH=100"})  // only one has cuDNN's backward at 256
        ReferenceCase("qwen35-text").check_first_steps(1, 1, on_gpu + words_of("--dtype bf16"), emulated({gpu}));
    check_start("qwen2", 1, words_of("--dtype bf16"));
    const ReferenceCase reference("qwen35-text");
    CHECK(succeed(reference.generate_words() + on_gpu + Words{"--dtype", "fp32"}, 1, emulated()).out ==
          reference.greedy_answer());
}

TEST_CASE("gpu reference: eval gives the CPU's figures") {
    const Words words = ReferenceCase("qwen3-moe").words("eval") + words_of("--json --batch-size 5 --dtype fp32");
    const Json expected = succeed(words).json_lines()[0],
               actual = succeed(words + on_gpu, 2, emulated()).json_lines()[0];
    CHECK(actual["loss"].get<double>() == doctest::Approx(expected["loss"].get<double>()).epsilon(1e-6));
    for (const char* key : {"samples", "label_tokens", "exact_match"}) CHECK(actual[key] == expected[key]);
}

// Only when it is asked for by name: make test TESTS='slow*'
TEST_CASE("slow: every case in both types, on 1 and 2 emulated GPUs" * doctest::skip()) {
    for (const std::string& name : case_names) {
        for (const int ranks : {1, 2}) {
            check_whole(name, ranks, {});
            for (const char* attention : {"cudnn", "native"})
                check_whole(name, ranks, {"--dtype", "bf16", "--attention", attention});
        }
    }
}

TEST_CASE("slow: whole runs in fp32, in layouts of emulated GPUs" * doctest::skip()) {
    for (const char* flags :
         {"--dp 2 --fsdp 2", "--tp 4 --vision-tp 2", "--cp 2 --ep 4", "--pp 2 --ep 2 --pp-schedule zbv"})
        check_whole("vl-moe", 4, words_of(flags));
    for (const char* flags :
         {"--tp 2 --cp 2", "--pp 2 --dp 2 --pp-schedule interleaved", "--pp 4 --pp-schedule gpipe", "--pp 2 --tp 2"})
        check_whole("qwen3", 4, words_of(flags));
    for (const char* flags : {"--tp 2 --cp 2 --vision-tp 2", "--pp 2 --fsdp 2 --pp-schedule zbv"})
        check_whole("qwen35-vl", 4, words_of(flags));
    check_whole("vl-moe", 16, words_of("--place embedding=0-15:4 vision=0-15:4 --ep 4"), {"TITANITE_SIMT_GPUS=16"});
}

TEST_CASE("slow: the demo's first steps, with default flags on 8 emulated GPUs, give the CPU's losses" *
          doctest::skip()) {
    const Scratch scratch;
    const char* source = std::getenv("FASHION_MNIST");
    succeed({source != nullptr ? source : "/usr/share/datasets/fashion-mnist", scratch / "data"}, 1,
            {use_program("fashion_mnist")});
    succeed({"new", "--model", "tiny-vl", "--out", scratch / "model"});
    const Words train = Words{"train", "--model", scratch / "model", "--data", scratch / "data/train.jsonl"} +
                        words_of("--init scratch --steps 4 --weight-decay 0.01 --out");
    succeed(train + Words{scratch / "cpu"});
    const Outcome outcome =
        succeed(train + Words{scratch / "gpu"} + words_of("--tp 2 --cp 2"), 8, emulated({"TITANITE_SIMT_GPUS=8"}));
    check_mentions(outcome.errors, {"device: cuda", "bf16, 8 ranks"});
    const std::vector<Json> expected = read_lines(scratch / "cpu/metrics.jsonl"),
                            actual = read_lines(scratch / "gpu/metrics.jsonl");
    REQUIRE(actual.size() == 4);
    for (size_t step = 0; step < actual.size(); step++) {
        MESSAGE("loss ", actual[step]["loss"].dump(), ", and on the CPU ", expected[step]["loss"].dump());
        CHECK(actual[step]["loss"].get<double>() ==
              doctest::Approx(expected[step]["loss"].get<double>()).epsilon(5e-3).scale(0));
    }
}

}  // namespace titanite::test
