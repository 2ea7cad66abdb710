// What the host asks of CUDA in a step, from the emulator's log.
#include <cmath>
#include <sstream>

#include "kernels/adamw.h"
#include "kernels/cuda/gpu.h"
#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

struct RuntimeCall {
    std::string kind;  // "allocate", "wait" or a stream
    std::string name;
};

// Every step's only sample is the same, so the second is as steady as any.
struct SteadyStep {
    SteadyStep(const std::string& model, int ranks, const std::string& flags) {
        const ReferenceCase reference(model);
        const Json record = read_lines(reference.folder / "data.jsonl")[0];
        const Scratch scratch;
        const fs::path copy = scratch.copy(reference.folder, "case");  // for its images
        const Words words =
            Words{"--model", copy / "model", "--data", scratch.write("case/one.jsonl", json_line(record))} + on_gpu +
            words_of("--steps 3 --batch-size 2 --no-check --dtype fp32 " + flags);
        succeed(Words{"train", "--out", scratch / "run"} + words, ranks,
                emulated({"TITANITE_SIMT_LOG=" + (scratch / "log-").string()}));
        plan = succeed(Words{"plan", "--json", "--ranks", std::to_string(ranks)} + words).json_lines()[0];

        std::istringstream log(read_file(scratch / "log-0"));
        int updates = 0;
        for (std::string line; std::getline(log, line);) {
            updates += line.find("clip_factor") != std::string::npos ? 1 : 0;
            if (updates == 2) calls.push_back({line.substr(0, line.find(':')), line.substr(line.find(':') + 2)});
        }
        REQUIRE(updates == 3);
    }

    int64_t count(const std::string& kind, const std::string& start = "") const {
        return std::count_if(calls.begin(), calls.end(), [&](const RuntimeCall& call) {
            return call.kind == kind && call.name.starts_with(start);
        });
    }

    std::vector<RuntimeCall> calls;  // of rank 0, from one step's clipping to the next's
    Json plan;
};

void check_step(const std::string& model, int ranks, const std::string& flags) {
    INFO(model, " ", flags);
    const SteadyStep step(model, ranks, flags);
    CHECK(step.count("allocate") == 0);
    CHECK(step.count("wait") == 1);

    const std::string& kernels = step.calls[0].kind;
    CHECK(step.count(kernels) - step.count(kernels, "cudaMemcpy") - step.count(kernels, "cudaEventRecord") -
              step.count(kernels, "cudaStreamWaitEvent") ==
          step.plan["ranks"][0]["launches"].get<int64_t>());

    // The emulator refuses any that are not from pinned memory. Their stream has nothing else, and so waits for
    // nothing.
    const std::string upload = "cudaMemcpyAsync from the host";
    const auto first = std::find_if(step.calls.begin(), step.calls.end(),
                                    [&](const RuntimeCall& call) { return call.name == upload; });
    REQUIRE(first != step.calls.end());
    CHECK(step.count(first->kind) == step.count(first->kind, upload));
}

}  // namespace

TEST_CASE("gpu step: it allocates nothing, waits once, uploads ahead, and launches what plan says") {
    check_step("qwen3", 1, "--micro-tokens 1");
    check_step("qwen3-moe", 1, "--dtype bf16");
    check_step("vl-dense", 2, "--dtype bf16");
    check_step("llama", 4, "--tp 2 --pp 2");
    check_step("qwen3-moe", 2, "--ep 2");
}

TEST_CASE("gpu step: cuDNN's plans are built before the first, whatever the samples") {
    const Scratch scratch;
    std::string lines;
    for (int sample = 0; sample < 30; sample++)  // the steps differ in their longest sample, and in how many there are
        lines += json_line({{"text", std::string(sample == 12 ? 1100 : sample < 12 ? 3 + 40 * (sample % 6) : 2, 'a')}});
    succeed({"new", "--model", "tiny-text", "--out", scratch / "model"});
    patch_json(scratch / "model/config.json", R"({"num_hidden_layers": 1})");
    succeed(Words{"train", "--model", scratch / "model", "--data", scratch.write("a.jsonl", lines), "--out",
                  scratch / "run"} +
                on_gpu +
                words_of("--init scratch --no-shuffle --no-check --batch-size 12 --micro-tokens 1200 --steps 3"),
            1, emulated({"TITANITE_SIMT_LOG=" + (scratch / "log-").string()}));
    const std::string log = read_file(scratch / "log-0");
    CHECK(log.rfind("a cuDNN plan") < log.find("fill_slots"));
    CHECK(log.find("fill_slots") != std::string::npos);
}

TEST_CASE("gpu step: cuDNN's plans cover the longer micro-batches that recomputation allows") {
    const Scratch scratch;
    succeed({"new", "--model", "tiny-text", "--out", scratch / "model"});
    const auto data = scratch.write("a.jsonl", json_line({{"text", std::string(1100, 'a')}}));
    const Outcome outcome =
        succeed(Words{"train", "--model", scratch / "model", "--data", data, "--out", scratch / "run"} + on_gpu +
                    words_of("--init scratch --no-check --batch-size 1 --steps 1 --max-memory 0.025"),
                1, emulated({"TITANITE_SIMT_LOG=" + (scratch / "log-").string()}));
    check_mentions(outcome.errors, {"recompute: full"});
    const std::string log = read_file(scratch / "log-0");
    CHECK(log.rfind("a cuDNN plan") < log.find("fill_slots"));
    CHECK(log.find("fill_slots") != std::string::npos);
}

TEST_CASE("gpu step: a gradient or a loss that is not finite changes nothing") {
    Gpu gpu(0, {});
    gpu.take_memory(1 << 20);
    const auto cpu = Device::cpu(1 << 20, 1);
    for (Device* device : {static_cast<Device*>(&gpu), cpu.get()}) {
        const auto after = [&](const std::vector<float>& squares) {
            const auto ones = [&] { return device->upload(std::vector<float>{1}, 1); };
            const AdamW op{ones(),
                           ones(),
                           ones(),
                           ones(),
                           {},
                           ones(),
                           {.one_minus_beta1 = 1, .eps = 1, .step_size = 1, .decay = 1}};
            device->run(ClipFactor{op.clip, device->upload(squares, std::ssize(squares)), 1});
            device->run(op);
            return device->download<float>(op.master)[0];
        };
        CHECK(after({9, 7, 100}) == doctest::Approx(0.75));
        CHECK(after({9, INFINITY, 100}) == 1);
        CHECK(after({NAN, 7, 100}) == 1);
        CHECK(after({9, 7, INFINITY}) == 1);
    }
}

}  // namespace titanite::test
