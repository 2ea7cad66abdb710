// The real cuDNN compiles the product's plans for the published models, within the scratch that attention declares.
#include "tests/support/program.h"

namespace titanite::test {
namespace {

// The words are those of tests/cudnn/plans.cpp.
std::vector<Json> compile(const Words& words) {
    std::vector<Json> plans = succeed(words, 1, {use_program("cudnn/plans")}).json_lines();
    REQUIRE(plans.size() == 2);
    return plans;
}

}  // namespace

TEST_CASE("real cuDNN: plans for Hopper fit the declared scratch, with little to spare") {
    const std::map<std::string, Words> attentions{
        {"Qwen3-VL-2B", {"16", "8", "128", "2048", "3", "900", "causal"}},
        {"Qwen3-VL-4B and 8B", {"32", "8", "128", "8000", "20", "1500", "causal"}},
        {"Qwen3-VL-30B-A3B", {"32", "4", "128", "32768", "1", "32768", "causal"}},
        {"Qwen3.5-9B", {"16", "4", "256", "8000", "20", "1500", "causal"}},
        {"Llama 3.2 1B", {"32", "8", "64", "4100", "300", "40", "causal"}},
        {"the ViT of 2B and 4B", {"16", "16", "64", "65536", "1", "65536"}},
        {"the ViT of 8B and 30B-A3B", {"16", "16", "72", "7000", "9", "1024"}}};
    for (const auto& attention : attentions) {
        for (const Json& plan : compile(Words{"90"} + attention.second)) {
            INFO(attention.first, ": ", plan.dump());
            const int64_t taken = plan["taken"];
            const int64_t declared = plan["declared"];
            CHECK(taken <= declared);
            CHECK(declared <= taken + taken / 16 + (1 << 20));
        }
    }
}

TEST_CASE("real cuDNN: Ampere takes its own form of lse, and more scratch than is declared") {
    const Json backward = compile({"80", "16", "8", "128", "2048", "3", "900", "causal"})[1];
    CHECK(backward["taken"].get<int64_t>() > backward["declared"].get<int64_t>());
}

}  // namespace titanite::test
