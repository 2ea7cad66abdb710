// --fp8 as a CPU imitates it, and as `plan` counts it.
#include "tests/support/fp8_checks.h"

namespace titanite::test {

TEST_CASE("fp8: a linear layer rounds as torchao does, forward and backward") {
    check_fp8_against_torchao(*Device::cpu(1 << 24, 2));
}

TEST_CASE("fp8: the fused MLP gives the bits of the plain one") { check_fused_fp8_mlp(*Device::cpu(1 << 24, 2)); }

TEST_CASE("fp8: the reference cases' losses stay within 3% of fp32's") {
    for (const std::string& name : case_names) check_fp8_losses(name, 1, "");
    for (const char* name : {"tuned/lora-q-v", "tuned/only-table"}) check_fp8_losses(name, 1, "");
}

TEST_CASE("fp8: so they do in layouts, and recomputing or putting off gradients changes no bit") {
    check_fp8_losses("vl-odd", 3, "--tp 3");  // whole keys, and only some ranks' MLPs are fused
    check_fp8_losses("tuned/lora", 2, "--tp 2");
    check_fp8_losses("llama", 4, "--tp 2 --fsdp 2");
    const std::vector<double> plain = check_fp8_losses("qwen3", 1, "");
    for (const std::string recompute : {"selective", "full"})
        CHECK(check_fp8_losses("qwen3", 1, "--recompute " + recompute) == plain);
    CHECK(check_fp8_losses("qwen3", 2, "--pp 2 --pp-schedule zbv") ==
          check_fp8_losses("qwen3", 2, "--pp 2 --pp-schedule interleaved"));
}

TEST_CASE("fp8: it takes the decoder layers' dense matmuls and no others") {
    const auto flops = [](const std::string& flags) {
        std::map<std::string, double> totals;
        const Json report = Json::parse(
            succeed(
                words_of("plan --model qwen3-vl-30b-a3b --max-memory 9999 --batch-size 1 --images 1 --json " + flags))
                .out);
        for (const Json& kernel : report["kernels"]) totals[kernel["kernel"]] = kernel["flops"];
        return totals;
    };
    auto without = flops(""), with = flops("--fp8");
    CHECK(with["fp8_matmul"] == 6.0 * 2048 * 48 * 2048 * (32 + 4 + 4 + 32) * 128);  // q, k, v and o
    CHECK(with["fp8_matmul"] + with["matmul"] == without["matmul"]);
    CHECK(with["grouped_matmul"] == without["grouped_matmul"]);
}

TEST_CASE("fp8: an overflow is not clipped away") {
    const auto device = Device::cpu(1 << 20, 1);
    const Fp8Bench bench(*device);
    for (const float bad : {INFINITY, NAN}) {
        const Tensor y = device->empty(DType::bf16, 1, 1);
        fp8::forward(*device, y, fp8::values_of(*device, bench.upload({1, bad}, 1)), bench.upload({1, 1}, 1));
        CHECK(std::isnan(bench.download(y)[0]));
    }
}

TEST_CASE("fp8: it needs bf16, and a GPU that has it") {
    check_refused(ReferenceCase("llama").words("eval") + Words{"--fp8"}, {"--fp8 needs --dtype bf16"});
    check_refused(words_of("plan --model tiny-text --fp8 --dtype fp32"), {"--fp8 needs --dtype bf16"});
    check_refused(words_of("plan --model tiny-text --fp8 --gpu a100"), {"--fp8 needs", "sm_89", "a100 is sm_80"});
}

}  // namespace titanite::test
