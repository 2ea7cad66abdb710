// What fits on one RTX 4090, and what is advised for a run that does not.
#include "tests/support/program.h"

namespace titanite::test {
namespace {

Words on_one_card(const std::string& flags) {
    return words_of("plan --gpu rtx4090 --ranks 1 --batch-size 32 --seq-len 2048 --model " + flags);
}

Json plan_for_one_card(const std::string& flags) { return succeed(on_one_card(flags + " --json")).json_lines()[0]; }

}  // namespace

TEST_CASE("one card: the published models fit in 24 GB") {
    for (const char* flags : {"qwen3-vl-8b --lora-rank 16", "qwen3-vl-30b-a3b --lora-rank 16 --quantize nf4"})
        CHECK_MESSAGE(plan_for_one_card(flags)["fits"] == true, flags);

    const Json offloaded = plan_for_one_card("qwen3-vl-2b --offload optimizer");
    CHECK(offloaded["fits"] == true);
    CHECK(offloaded["tokens_per_s"] >=
          0.85 * plan_for_one_card("qwen3-vl-2b --max-memory 1000")["tokens_per_s"].get<double>());
    CHECK(offloaded["ranks"][0]["host_bytes"].get<double>() ==
          doctest::Approx(12 * offloaded["parameters"].get<double>()).epsilon(1e-3));
    CHECK(plan_for_one_card("qwen3-vl-2b --offload optimizer --host-bandwidth 16")["step_seconds"] >
          offloaded["step_seconds"].get<double>() + 0.5);

    const Json all = plan_for_one_card("qwen3-vl-8b --offload all");
    CHECK(all["fits"] == true);
    CHECK(all["step_seconds"] < plan_for_one_card("qwen3-vl-8b --offload all --recompute none")["step_seconds"]);
    check_mentions(plan_for_one_card("qwen3-vl-8b --offload all --max-host-memory 128")["problem"],
                   {"147.0 GiB of the host's"});
}

TEST_CASE("one card: --auto finds the cheapest flags, and changes the results only if it must") {
    const Json small = plan_for_one_card("qwen3-vl-2b --auto")["layouts"];
    REQUIRE(small.size() == 1);
    check_mentions(small[0]["flags"], {"--offload optimizer"});

    const Json lora = plan_for_one_card("qwen3-vl-30b-a3b --lora-rank 16 --batch-size 4 --auto")["layouts"];
    REQUIRE(lora.size() == 2);
    check_mentions(lora[0]["flags"], {"--offload all"});
    check_mentions(lora[1]["flags"], {"--quantize nf4"});
    CHECK(lora[0]["changes_results"] == false);
    CHECK(lora[1]["changes_results"] == true);

    check_mentions(succeed(on_one_card("qwen3-vl-8b --batch-size 4 --max-memory 12 --max-host-memory 8 --auto")).out,
                   {"No layout", "change the results: --lora-rank 16 --quantize nf4"});
}

}  // namespace titanite::test
