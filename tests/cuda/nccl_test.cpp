// What a run asks of NCCL: its own collectives, memory before the tensors take it, and the events round each call.
#include <regex>

#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

Words one_step(const std::string& name, const fs::path& out, const std::string& flags) {
    return ReferenceCase(name).train_words(out) + on_gpu + words_of("--steps 1 --no-check " + flags);
}

// The first call that --log-collectives shows in this place, as the emulator names it.
std::string call_in(const std::string& log, const std::string& place, const std::string& function) {
    std::smatch match;
    REQUIRE(std::regex_search(log, match, std::regex("rank 0: " + place + ".*?: (" + function + R"(\(\d+))")));
    return match[1].str() + ")";
}

}  // namespace

TEST_CASE("nccl: only the pipeline and true all-to-alls send messages") {
    const auto log = [](const std::string& flags) {
        return succeed(Words{"plan", "--model", fixture("qwen3-moe/model"), "--log-collectives"} + words_of(flags))
            .errors;
    };
    for (const char* flags : {"--tp 3", "--ep 2", "--dp 2 --fsdp 2", "--tp 3 --seq-len 101 --labels 7 --batch-size 1"})
        CHECK_MESSAGE(log(flags).find("ncclSend") == std::string::npos, flags);
    check_mentions(log("--dp 2"), {"reduce of model.layers.0: all_reduce in dp [0-1]: ncclAllReduce"});
    CHECK(log("--tp 3 --deterministic").find("ncclReduceScatter") == std::string::npos);
}

// Seven peers take more than the reserve that the arena leaves on a GPU of this size.
TEST_CASE("nccl: 8 ranks that all send to each other have the memory for it") {
    const Scratch scratch;
    succeed(one_step("qwen3-moe", scratch / "run", "--dp 8 --deterministic --batch-size 2"), 8,
            emulated({"TITANITE_SIMT_MEMORY=80G"}));
}

TEST_CASE("nccl: the emulator catches a missing wait in the overlap of each axis") {
    struct Axis {
        int ranks;
        std::string flags, place, function, model = "qwen3-moe";
    };
    for (const Axis& axis : {Axis{3, "--tp 3 --replicate-below 1GB", "forward 0 of model.layers", "ncclAllGather"},
                             {3, "--cp 3", "forward 0 of model.layers", "ncclSend"},
                             {2, "--ep 2 --dp 2", "forward 0 of model.layers", "ncclReduceScatter"},
                             {2, "--dp 2", "reduce of model.embed_tokens", "ncclAllReduce", "qwen3"}}) {
        INFO(axis.flags, ": ", axis.function);
        const Scratch scratch;
        const Words sound = one_step(axis.model, scratch / "sound", axis.flags + " --batch-size 4");
        const std::string log =
            succeed(sound + Words{"--log-collectives"}, axis.ranks, emulated({"TITANITE_SIMT_SEED=1"})).errors;
        const std::string fault = "TITANITE_SIMT_BREAK=wait for " + call_in(log, axis.place, axis.function);
        const Outcome planted =
            attempt(sound + Words{"--out", scratch / "planted"}, axis.ranks, emulated({fault, "TITANITE_SIMT_SEED=1"}));
        const auto norm = [&](const char* out) {
            return read_lines(scratch / out / "metrics.jsonl").at(0)["grad_norm"];
        };
        if (planted.status == 0) {
            CHECK(norm("planted") != norm("sound"));
        } else {
            check_mentions(planted.errors, {"not finite"});
        }
    }
}

TEST_CASE("nccl: a network's fault ends the job at once, and names the rank") {
    const Scratch scratch;
    const Outcome outcome =
        attempt(one_step("qwen3-moe", scratch / "run", "--timeout 0"), 2, emulated({"TITANITE_SIMT_NCCL=cut"}));
    CHECK(outcome.status == 1);
    check_mentions(outcome.errors, {"rank 1: NCCL failed while running a collective", "network error"});
}

TEST_CASE("nccl: ranks that Slurm hides from each other are told what to ask for") {
    const Scratch scratch;
    const fs::path bind =
        scratch.write("bind", "#!/bin/sh\nCUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_RANK exec \"$REAL\" \"$@\"\n");
    fs::permissions(bind, fs::perms::owner_all);
    const Words slurm{"TITANITE=" + bind.string(), "REAL=" + emulated()[0].substr(sizeof "TITANITE"), "SLURM_JOB_ID=1"};
    const Words train = one_step("qwen3-moe", scratch / "run", "--batch-size 2");
    check_mentions(attempt(train, 2, slurm + Words{"TITANITE_SIMT_NCCL=isolated"}).errors,
                   {"--gpus-per-task", "--gpus-per-node"});
    succeed(train, 2, slurm);  // NCCL still reaches GPUs that only CUDA_VISIBLE_DEVICES hides
}

}  // namespace titanite::test
