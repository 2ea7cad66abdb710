// Offloading changes no bit, and takes the memory that plan says.
#include <set>
#include <sstream>

#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

// Two steps of several micro-batches, so that gradients go to the host and come back.
struct OffloadedRuns {
    OffloadedRuns(const std::string& name, int count, const std::string& more)
        : reference(name), ranks(count), flags(words_of(more)) {}

    Words words(const std::string& out, const std::string& mode) const {
        return reference.train_words(scratch / out) + on_gpu +
               words_of(
                   "--steps 2 --batch-size 4 --micro-tokens 1 --max-tokens 48 --bad-samples skip --no-check "
                   "--deterministic --threads 1 --offload " +
                   mode) +
               flags;
    }

    WeightMap weights(const std::string& mode, const Words& settings = {}) const {
        succeed(words(mode, mode), ranks, emulated(settings));
        return read_weights(scratch / mode / "model");
    }

    void check_alike(const Words& modes = {"optimizer", "all"}) const {
        INFO(reference.folder.string(), " on ", ranks, " ranks");
        const WeightMap expected = weights("none");
        CHECK((expected != read_weights(reference.folder / "model")));
        for (const std::string& mode : modes)
            CHECK_MESSAGE((weights(mode, {"TITANITE_SIMT_SEED=1"}) == expected), mode);
    }

    Scratch scratch;
    ReferenceCase reference;
    int ranks;
    Words flags;
};

}  // namespace

TEST_CASE("offload: the three modes give the same weights, bit for bit") {
    OffloadedRuns("vl-odd", 1, "--dtype bf16").check_alike();
    OffloadedRuns("vl-odd", 1, "--dtype fp32 --recompute full").check_alike({"all"});
    OffloadedRuns("vl-odd", 2, "--dtype bf16 --fsdp 2").check_alike({"all"});
}

TEST_CASE("slow: offload gives the same weights in other layouts, and with QLoRA" * doctest::skip()) {
    OffloadedRuns("qwen3-moe", 4, "--dtype bf16 --dp 2 --ep 2 --batch-size 16 --micro-tokens 100").check_alike();
    OffloadedRuns("qwen35-moe-text", 1, "--dtype bf16 --fp8").check_alike();
    OffloadedRuns("vl-odd", 4, "--dtype bf16 --dp 2 --pp 2").check_alike({"all"});  // with a copy of the tied table
    OffloadedRuns("vl-dense", 2, "--dtype bf16 --pp 2 --pp-schedule zbv").check_alike();
    OffloadedRuns("vl-odd", 3, "--dtype bf16 --tp 2 --place embedding=2 vision=2 --micro-tokens 100").check_alike();
    OffloadedRuns("vl-odd", 2, "--dtype fp32 --fsdp-weights keep --transport mpi").check_alike();
    OffloadedRuns("vl-odd", 2, "--dtype bf16 --dp 2 --replicate-below 2KiB --shard *norm*").check_alike();
    OffloadedRuns("vl-odd", 2, "--dtype bf16 --lora-rank 2 --lora-targets all-linear,experts --quantize nf4")
        .check_alike();
}

TEST_CASE("offload: each of a copy's waits is needed, and the emulator sees it missing") {
    const OffloadedRuns runs("vl-odd", 1, "--dtype bf16 --batch-size 2");
    const WeightMap expected = runs.weights("all", {"TITANITE_SIMT_LOG=" + (runs.scratch / "log-").string()});
    std::set<int> streams;
    std::istringstream log(read_file(runs.scratch / "log-0"));
    for (std::string line; std::getline(log, line);) {
        if (line.starts_with("stream ")) streams.insert(std::stoi(line.substr(line.find(' '))));
    }
    REQUIRE(streams.size() == 4);  // the kernels', the inputs', and one for each direction
    const int kernels = *streams.begin();
    for (const int bus : {*streams.rbegin() - 1, *streams.rbegin()}) {
        for (const auto& [waiter, awaited] : {std::pair(kernels, bus), std::pair(bus, kernels)}) {
            const std::string fault = fmt::format("wait of stream {} for {}", waiter, awaited);
            const Outcome outcome = attempt(runs.words(fault, "all"), 1, emulated({"TITANITE_SIMT_BREAK=" + fault}));
            CHECK_MESSAGE((outcome.status != 0 || read_weights(runs.scratch / fault / "model") != expected), fault);
        }
    }
}

TEST_CASE("offload: a checkpoint resumes in another mode") {
    const OffloadedRuns runs("vl-odd", 1, "--dtype bf16 --batch-size 2 --steps 4 --resume");
    int steps = 0;
    for (const char* mode : {"all", "optimizer", "none", "all"})
        succeed(runs.words("resumed", mode) + Words{"--steps", std::to_string(++steps)}, 1, emulated());
    CHECK((read_weights(runs.scratch / "resumed/model") == runs.weights("none")));
}

TEST_CASE("offload: plan has the GPU's memory and the host's to the byte, and a host that is too small is refused") {
    const OffloadedRuns runs("vl-odd", 1, "--dtype bf16 --steps 1 --batch-size 2");
    const auto check_mode = [&](const std::string& out, const std::string& mode, const Words& flags) {
        Words words = runs.words(out, mode) + flags;
        words[0] = "plan";
        const Json plan = succeed(words + Words{"--json"}).json_lines()[0]["ranks"][0];
        words[0] = "train";
        const auto with_host = [&](int64_t bytes) {
            return words + Words{"--max-host-memory", fmt::format("{}", static_cast<double>(bytes) / (1 << 30))};
        };
        check_refused(with_host(plan["host_bytes"].get<int64_t>() - 1),
                      {"--offload " + mode + " needs", "--offload none"}, 1, emulated());
        CHECK(!fs::exists(runs.scratch / out));
        succeed(with_host(plan["host_bytes"]), 1, emulated());
        CHECK(read_lines(runs.scratch / out / "metrics.jsonl")[0]["ranks"][0]["peak_bytes"] == plan["peak_bytes"]);
        CHECK(plan["optimizer_bytes"] == 0);
        return plan;
    };
    const Json optimizer = check_mode("optimizer", "optimizer", {});
    CHECK(optimizer["to_device_bytes"].get<double>() ==
          doctest::Approx(optimizer["host_bytes"].get<double>()).epsilon(0.05));
    CHECK(optimizer["to_host_bytes"] == optimizer["to_device_bytes"]);
    CHECK(check_mode("all", "all", {})["host_bytes"] > optimizer["host_bytes"]);
    check_mode("qlora", "all", words_of("--lora-rank 4 --lora-targets decoder,experts --quantize nf4"));
}

TEST_CASE("offload: adapters on experts and NF4 take PEFT's steps on a GPU") {
    const ReferenceCase reference("adapters/tied");
    reference.check_first_steps(
        2, 1, on_gpu + Words{"--no-check", "--offload", "all", "--adapter", reference.results / "adapter"}, emulated());
    ReferenceCase("tuned/qlora-odd").check_first_steps(2, 1, on_gpu + words_of("--dtype bf16 --no-check"), emulated());
}

}  // namespace titanite::test
