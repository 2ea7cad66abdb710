// Every parallelism, alone and in every mix, takes the same steps as transformers.
#include <numeric>

#include "core/random.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

struct Row {
    const char* name;
    int ranks;
    const char* flags;
};

void check_rows(std::initializer_list<Row> rows) {
    for (const Row& row : rows) {
        INFO(std::string(row.flags));
        ReferenceCase(row.name).check_training(row.ranks, words_of(row.flags));
    }
}

// The steps' metrics and the final weights of a short run.
struct Run {
    Run(const std::string& name, int ranks, const Words& flags) {
        const Scratch scratch;
        succeed(ReferenceCase(name).train_words(scratch / "run") + Words{"--steps", "2"} + flags, ranks);
        steps = read_lines(scratch / "run/metrics.jsonl");
        weights = read_weights(scratch / "run/model");
    }

    // A step moves a weight by about 1e-2, so this allows it a fiftieth of that.
    void check_like(const Run& alone, std::initializer_list<const char*> keys = {"loss", "grad_norm"}) const {
        for (size_t step = 0; step < steps.size(); step++) {
            for (const char* key : keys)
                CHECK(steps[step][key].get<double>() ==
                      doctest::Approx(alone.steps[step][key].get<double>()).epsilon(2e-5));
        }
        for (const auto& entry : alone.weights) {
            const std::vector<float>& values = weights.at(entry.first).values;
            float worst = 0;
            for (size_t i = 0; i < values.size(); i++)
                worst = std::max(worst, std::abs(values[i] - entry.second.values[i]));
            CHECK_MESSAGE(worst < 2e-4, entry.first);
        }
    }

    std::vector<Json> steps;
    WeightMap weights;
};

}  // namespace

TEST_CASE("layouts: each axis alone") {
    check_rows({{"vl-dense", 2, "--dp 2"},
                {"vl-dense", 2, "--tp 2"},
                {"vl-dense", 2, "--cp 2"},
                {"vl-dense", 2, "--pp 2"},
                {"vl-dense", 2, "--vision-tp 2"},
                {"vl-moe", 2, "--ep 2"},
                {"llama", 4, "--tp 4"}});
}

TEST_CASE("layouts: every pair of axes") {
    check_rows({{"qwen3", 4, "--dp 2 --fsdp 2"},         {"qwen3", 4, "--dp 2 --tp 2"},
                {"llama", 4, "--dp 2 --cp 2"},           {"qwen3", 4, "--dp 2 --pp 2"},
                {"vl-moe", 4, "--dp 4 --ep 2"},          {"vl-moe", 4, "--dp 4 --vision-tp 2"},
                {"llama", 4, "--fsdp 2 --tp 2"},         {"qwen3", 4, "--fsdp 2 --cp 2"},
                {"qwen3", 4, "--fsdp 2 --pp 2"},         {"vl-moe", 6, "--fsdp 6 --ep 2"},
                {"vl-moe", 4, "--vision-tp 2"},          {"qwen3", 4, "--tp 2 --cp 2"},
                {"qwen3", 4, "--tp 2 --pp 2"},           {"vl-moe", 2, "--tp 2 --ep 2"},
                {"vl-dense", 4, "--tp 4 --vision-tp 2"}, {"llama", 4, "--cp 2 --pp 2"},
                {"vl-moe", 2, "--cp 2 --ep 2"},          {"vl-moe", 4, "--cp 2 --vision-tp 4"},
                {"qwen3-moe", 4, "--pp 2 --ep 2"},       {"vl-moe", 4, "--pp 2 --vision-tp 2"},
                {"vl-moe", 4, "--ep 4 --vision-tp 4"}});
}

TEST_CASE("layouts: all at once") {
    check_rows({{"vl-moe", 16, "--dp 2 --cp 2 --tp 2 --pp 2 --ep 4 --vision-tp 2"},
                {"vl-moe", 16, "--fsdp 2 --cp 2 --tp 2 --pp 2 --ep 2 --vision-tp 4 --pp-schedule zbv --recompute full"},
                {"qwen3", 16, "--dp 2 --fsdp 2 --tp 2 --pp 2 --pp-schedule interleaved --recompute selective"}});
}

TEST_CASE("layouts: each schedule, with many micro-batches and with fewer than stages") {
    check_rows({{"vl-dense", 3, "--pp 3 --pp-schedule gpipe --micro-tokens 1"},
                {"vl-dense", 8, "--pp 8"},  // DeepStack's features cross several stages
                {"vl-dense", 3, "--pp 3 --pp-schedule interleaved"},
                {"vl-dense", 2, "--pp 2 --pp-schedule interleaved --pp-chunks 4"},
                {"vl-dense", 4, "--pp 4 --pp-schedule zbv"},
                {"qwen3", 12, "--pp 4 --dp 3"},
                {"qwen3", 10, "--pp 2 --pp-schedule zbv"},
                {"llama", 1, "--pp-schedule zbv"}});
}

TEST_CASE("layouts: sizes that do not divide") {
    check_rows({{"qwen3", 8, "--tp 8"},  // more ranks than key heads
                {"qwen3", 8, "--cp 8"},
                {"vl-odd", 3, "--tp 3"},  // 2 key heads, a width of 23, 509 words, and a step without images
                {"vl-odd", 6, "--tp 2 --cp 3"},
                {"vl-odd", 6, "--tp 3 --pp 2"},
                {"qwen3-moe", 3, "--tp 3 --ep 3"}});
}

TEST_CASE("layouts: ranks without samples or images, and experts without tokens") {
    check_rows({{"qwen3-moe", 12, "--ep 12"}, {"vl-odd", 10, "--ep 5 --dp 2"}});
}

TEST_CASE("layouts: what is kept, replicated and recomputed") {
    check_rows({{"vl-moe", 4, "--ep 2 --recompute selective --fsdp-weights keep --micro-tokens 100"},
                {"vl-odd", 3, "--recompute full --replicate-below 4KiB --shard *norm*"},
                {"qwen3", 4, "--pp 2 --replicate *embed* *o_proj* --replicate-below 0"}});
}

TEST_CASE("layouts: bf16") { check_rows({{"vl-dense", 8, "--tp 2 --cp 2 --pp 2 --vision-tp 2 --dtype bf16"}}); }

TEST_CASE("layouts: the balancing loss and the experts' load do not depend on layout or packing") {
    const Run plain("vl-moe", 1, {}), alone("vl-moe", 1, words_of("--moe-balance-loss 0.5"));
    CHECK(plain.steps[0]["moe_balance_loss"].is_null());
    CHECK(alone.steps[0]["loss"] == plain.steps[0]["loss"]);
    CHECK(std::abs(alone.steps[0]["grad_norm"].get<double>() / plain.steps[0]["grad_norm"].get<double>() - 1) > 1e-3);
    CHECK(alone.steps[0]["expert_load_max"] > 1);
    Run("vl-moe", 8, words_of("--moe-balance-loss 0.5 --tp 2 --cp 2 --pp 2 --ep 2 --recompute full --micro-tokens 200"))
        .check_like(alone, {"loss", "grad_norm", "moe_balance_loss", "expert_load_max", "experts_idle"});
    CHECK(Run("qwen3-moe", 1, {"--batch-size", "1"}).steps[0]["experts_idle"] > 0);
}

TEST_CASE("layouts: from scratch, every layout starts with the same weights") {
    const Words frozen = words_of("--init scratch --lr 0 --steps 1");
    CHECK((Run("vl-moe", 8, frozen + words_of("--tp 2 --pp 2 --ep 2 --vision-tp 4")).weights ==
           Run("vl-moe", 1, frozen).weights));
}

TEST_CASE("layouts: random ones agree with one rank") {
    const Random random(4, "layouts");
    int64_t draws = 0;
    const auto pick = [&](const auto& choices) { return choices.begin()[random.bits(draws++) % choices.size()]; };
    for (int trial = 0; trial < 8; trial++) {
        const bool moe = trial % 2 == 0;
        const int pp = pick(std::array{1, 2, 2, 3});
        const int tp = pick(std::array{1, 2, 4});
        const int cp = tp * pp > 4 ? 1 : pick(std::array{1, 2});
        const int data = tp * cp * pp > 4 ? 1 : pick(std::array{1, 2, 3});
        const int stage = data * cp * tp;
        const bool can_loop = !moe || pp < 3;
        const Words batch{"--batch-size", std::to_string(pick(std::array{1, 3, 7}))};
        const std::string flags = fmt::format(
            "--pp {} --tp {} --cp {} --dp {} --ep {} --vision-tp {} --pp-schedule {} --micro-tokens {} --recompute {} "
            "--fsdp-weights {} --replicate-below {}",
            pp, tp, cp, pick(std::array{1, data}), moe ? std::gcd(stage, pick(std::array{2, 8})) : 1,
            std::gcd(stage, pick(std::array{1, 2, 4})),
            can_loop ? pick(std::array{"gpipe", "1f1b", "interleaved", "zbv"}) : pick(std::array{"gpipe", "1f1b"}),
            pick(std::array{1, 150, 9999}), pick(std::array{"none", "selective", "full"}),
            pick(std::array{"regather", "keep"}), pick(std::array{"0", "1KB", "1GB"}));
        INFO(flags, " --batch-size ", batch[1]);
        const char* name = moe ? "vl-moe" : "vl-dense";
        Run(name, stage * pp, batch + words_of(flags)).check_like(Run(name, 1, batch));
    }
}

TEST_CASE("layouts: a width may be smaller than tp") {
    const Scratch scratch;
    const fs::path narrow = scratch.copy(fixture("vl-dense/model"), "narrow");
    patch_json(narrow / "config.json",
               R"({"text_config": {"intermediate_size": 3}, "vision_config": {"intermediate_size": 2}})");
    const Words flags{"--model", narrow, "--init", "scratch", "--batch-size", "2"};
    Run("vl-dense", 4, flags + words_of("--tp 4 --vision-tp 4")).check_like(Run("vl-dense", 1, flags));
}

TEST_CASE("layouts: the memory plan allows for popular experts, and for a pipeline that is never full") {
    const Scratch scratch;
    std::string lines;
    for (int i = 0; i < 1000; i++) lines += json_line({{"text", "aaa a a a a a a a a a a"}});
    succeed(Words{"train", "--model", fixture("qwen3-moe/model"), "--data", scratch.write("same.jsonl", lines), "--out",
                  scratch / "run"} +
                words_of("--ep 6 --batch-size 1000 --max-memory 0.002"),
            6);
    CHECK(read_lines(scratch / "run/metrics.jsonl")[0]["expert_load_max"] > 4);
    CHECK(Run("vl-dense", 2, words_of("--pp 2 --pp-schedule zbv --batch-size 1 --max-memory 0.03")).steps.size() == 2);
}

TEST_CASE("layouts: eval counts each sample once") {
    const Words eval = ReferenceCase("vl-odd").words("eval") + Words{"--json", "--batch-size", "5"};
    const Json alone = succeed(eval).json_lines()[0];
    const Json split = succeed(eval + words_of("--tp 2 --cp 3 --pp 2"), 12).json_lines()[0];
    CHECK(split["loss"].get<double>() == doctest::Approx(alone["loss"].get<double>()).epsilon(1e-6));
    for (const char* key : {"samples", "label_tokens", "exact_match"}) CHECK(split[key] == alone[key]);
}

TEST_CASE("layouts: middle stages read no data, and still report their work") {
    for (const auto& schedule : {std::pair("1f1b", 2), {"interleaved", 2}, {"zbv", 0}}) {
        const Json step = Run("vl-dense", 3, {"--pp", "3", "--pp-schedule", schedule.first}).steps[1];
        for (int rank = 0; rank < 3; rank++) {
            const Json& own = step["ranks"][rank];
            CHECK((own["data_bytes"] > 0) == (rank == 0 || rank == schedule.second));
            CHECK(own["role"] == fmt::format("stage {}", rank));
            CHECK(own["tokens"] == step["tokens"]);
            CHECK(own["compute_seconds"] > 0);
        }
    }
}

TEST_CASE("layouts: an impossible one is refused, with some that work") {
    const Scratch scratch;
    const auto train = [&](const char* name, const char* flags) {
        return ReferenceCase(name).train_words(scratch / "run") + words_of(flags);
    };
    check_refused(train("vl-dense", "--tp 3"), {"--tp 3", "8 query heads", "nearest", "--fsdp 3"}, 3);
    check_refused(train("vl-dense", "--tp 4 --pp 2"), {"needs 8 ranks", "has 2", "\n  --tp 2"}, 2);
    check_refused(train("vl-moe", "--ep 3"), {"--ep 3", "8 experts"});
    check_refused(train("vl-moe", "--ep 4"), {"--ep 4", "2 ranks", "--fsdp 2 --ep 2"}, 2);
    check_refused(train("qwen3", "--ep 2"), {"has none"});
    check_refused(train("qwen3", "--vision-tp 2"), {"has none"});
    check_refused(train("vl-dense", "--vision-tp 3"), {"4 heads"});
    check_refused(train("qwen3", "--pp-schedule interleaved --pp-chunks 5"),
                  {"a layer for each chunk", "--pp-chunks 4 --pp-schedule interleaved"});
    check_refused(train("llama", "--pp 3 --pp-schedule zbv"), {"a layer for each chunk", "flags:\n  --pp 3\n"}, 3);
    check_refused(train("qwen3", "--dp 2 --max-memory 0.001"), {"--fsdp instead of --dp"}, 2);
    check_refused(train("qwen3", "--pp-schedule zbv --pp-chunks 3"), {"2 chunks", "interleaved"});
    check_refused(train("qwen3", "--replicate *q_prj*"), {"*q_prj*", "matches no tensor"});
    check_refused(train("qwen3", "--replicate-below much"), {"4MiB", "much"});
    check_refused(train("qwen3", "--moe-balance-loss 1"), {"experts"});
    CHECK(!fs::exists(scratch / "run"));
}

}  // namespace titanite::test
