// The ladders on the emulator.
#include <map>

#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

const Words gpu_ladder{"microbench", "--device",  "cuda", "--model", "tiny-qwen3.5", "--micro-tokens",
                       "9",          "--threads", "1",    "--json",  "--ladder"};

}  // namespace

TEST_CASE("cuda ladder: every rung is right under ASan and UBSan, and its times are labelled as emulated") {
    const Outcome outcome =
        succeed(gpu_ladder + Words{"all"}, 1, {use_program("simt/sanitized/titanite"), "TITANITE_SIMT_SEED=1"});
    check_mentions(outcome.errors, {"their times mean nothing"});
    std::map<std::string, Words> rungs;
    for (const Json& line : outcome.json_lines()) {
        CHECK_MESSAGE(line["status"] == "ok", line.dump());
        CHECK(line["device"] == "Emulated GPU (sm_90)");
        rungs[line["ladder"].get<std::string>() + " " + line["dtype"].get<std::string>()].push_back(line["rung"]);
    }
    const Words attention{"stored", "fused", "online", "tiles", "mma", "product (native)"};
    CHECK(rungs["attention fp32"] == attention);
    CHECK(rungs["attention bf16"] == attention + Words{"product (cudnn)"});
    for (const char* ladder : {"rmsnorm fp32", "rmsnorm bf16"})
        CHECK(rungs[ladder] == Words{"thread", "warp", "packs", "block", "product"});
    for (const char* ladder : {"delta fp32", "delta bf16"})
        CHECK(rungs[ladder] == Words{"tokens", "registers", "product"});
    CHECK(rungs["experts bf16"] == Words{"mma", "wgmma", "ring", "persistent", "outbox", "product"});
}

TEST_CASE("cuda ladder: every tiling of the experts' three matmuls is right") {
    const std::vector<Json> lines = succeed(gpu_ladder + Words{"tilings"}, 1, emulated()).json_lines();
    CHECK(lines.size() == 15);
    for (const Json& line : lines) CHECK_MESSAGE(line["status"] == "ok", line.dump());
    const Outcome ampere = attempt(gpu_ladder + Words{"experts"}, 1, emulated({"TITANITE_SIMT_ARCH=80"}));
    CHECK(ampere.status == 2);
    check_mentions(ampere.errors, {"needs bf16", "sm_90"});
}

TEST_CASE("cuda ladder: a wrong rung gets no time and fails the command, and the others are still timed") {
    const Outcome outcome = attempt(gpu_ladder + Words{"rmsnorm", "--dtype", "bf16"}, 1,
                                    emulated({"TITANITE_SIMT_BREAK=warp_per_row_kernel"}));
    CHECK(outcome.status == 1);
    check_mentions(outcome.errors, {"failed the check: rmsnorm warp\n"});
    CHECK(outcome.json_lines().size() == 5);
    for (const Json& line : outcome.json_lines()) CHECK(line.contains("seconds") == (line["rung"] != "warp"));
}

TEST_CASE("cuda ladder: each rung runs its own kernel, and the last the product's") {
    const auto fails = [](const std::string& ladder, const std::string& rung, const std::string& kernel) {
        const Outcome outcome = attempt(gpu_ladder + Words{ladder, "--kernel", rung, "--dtype", "fp32"}, 1,
                                        emulated({"TITANITE_SIMT_BREAK=" + kernel}));
        check_mentions(outcome.errors, {"failed the check: " + ladder + " " + rung + "\n"});
    };
    fails("rmsnorm", "thread", "thread_per_row_kernel");
    fails("rmsnorm", "packs", "packed_warp_kernel");
    fails("rmsnorm", "block", "block_per_row_kernel");
    fails("rmsnorm", "product", "norm_kernel");
    fails("delta", "tokens", "state_in_memory_kernel");
    fails("delta", "product", "delta_scan_kernel");
    fails("attention", "stored", "stored_scores_kernel");
    fails("attention", "fused", "fused_scores_kernel");
    fails("attention", "online", "online_softmax_kernel");
    fails("attention", "tiles", "shared_keys_kernel");
    fails("attention", "mma", "warp_matmuls_kernel");
    fails("attention", "product (native)", "attention_forward_kernel");
}

}  // namespace titanite::test
