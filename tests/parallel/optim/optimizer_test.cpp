// Muon and Adagrad take PyTorch's steps in every layout, and Muon does each matrix's work once.
#include "model/memory.h"
#include "tests/support/observer.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

void check_optimizer(const std::string& name, int ranks, const std::string& flags) {
    INFO(flags);
    ReferenceCase(name).check_training(ranks, words_of(flags));
}

// What one rank does in a step's update.
struct UpdateWork {
    UpdateWork(const ModelSpec& spec, const Layout& layout, int rank) {
        DryRun run(spec, layout, rank);
        Device& device = run.mesh().device();
        const Observer observer(device, [&](const OpInfo& info) {
            if (!info.is_matmul || device.label.pass != "optimizer") return;
            flops += info.flops;
            matmuls++;
        });
        const int samples = layout.data_ranks();
        state_bytes =
            run.step(split_in_halves(plan_batch(std::vector(samples, SampleShape{8, 4}), samples, 8))).optimizer;
    }

    int64_t flops = 0;
    int64_t matmuls = 0;
    int64_t state_bytes = 0;
};

ModelSpec with_muon(const std::string& name, ExpertLayout experts) {
    return {.config = ModelConfig::load(fixture(name + "/model"), true),
            .expert_layout = experts,
            .tuning = {.optimizer = OptimizerKind::muon}};
}

}  // namespace

TEST_CASE("muon: alone, and in layouts that cover every axis") {
    check_optimizer("muon", 1, "");
    check_optimizer("muon", 1, "--dtype bf16");
    check_optimizer("muon", 3, "--fsdp 3");
    check_optimizer("muon", 4, "--tp 4");  // its two key heads are not split
    check_optimizer("muon", 4, "--pp 2 --cp 2 --replicate *_proj*");
    check_optimizer("tuned/muon-lora", 4, "--tp 2");
}

TEST_CASE("muon: experts in either layout, and delta nets, under EP and TP") {
    check_optimizer("tuned/muon-odd", 5, "--ep 5");
    check_optimizer("tuned/muon-odd", 3, "--tp 3");  // in parts of unequal width
    check_optimizer("tuned/muon-qwen35", 2, "--tp 2 --ep 2");
    check_optimizer("tuned/muon-qwen35", 8, "--dp 2 --tp 2 --ep 4");
}

TEST_CASE("optimizers: their state resumes in another layout, and only with the same optimizer") {
    for (const char* name : {"tuned/muon-qwen35", "tuned/adagrad"}) {
        const ReferenceCase reference(name);
        const Scratch scratch;
        const Words train = reference.train_words(scratch / "run") + words_of("--save-every 2 --resume");
        succeed(train + words_of("--steps 2 --tp 2"), 2);
        check_refused(train + words_of("--optimizer adamw"), {"--optimizer: was", "is adamw"});
        succeed(train, 3);
        reference.check_run(scratch / "run", false);
    }
}

TEST_CASE("muon: each matrix is orthogonalized once, and the ranks share the work") {
    for (const ExpertLayout experts : {ExpertLayout::fused, ExpertLayout::separate}) {
        const ModelSpec spec = with_muon("qwen3-moe", experts);
        const UpdateWork alone(spec, {}, 0);
        CHECK(alone.matmuls <= 15 * 8);  // for eight shapes at most, although there are 288 experts' matrices
        for (const Layout& layout : {Layout{.fsdp = 3}, {.dp = 3}, {.tp = 3, .ep = 3}, {.dp = 2, .tp = 3, .ep = 2}}) {
            int64_t total = 0;
            for (int rank = 0; rank < layout.ranks(); rank++) {
                const int64_t flops = UpdateWork(spec, layout, rank).flops;
                CHECK(flops < 3 * alone.flops / (2 * layout.ranks()));
                total += flops;
            }
            CHECK(total == alone.flops);
        }
    }
}

TEST_CASE("muon: it keeps one number for each of its weights, where AdamW keeps two") {
    ModelSpec spec = with_muon("muon", ExpertLayout::fused);
    const DecoderConfig& c = spec.config.decoder;
    const int64_t weights = c.layers * c.width * (2 * (c.heads + c.key_heads) * c.head_size + 3 * c.mlp_width);
    const int64_t muon = UpdateWork(spec, {}, 0).state_bytes;
    spec.tuning.optimizer = OptimizerKind::adamw;
    CHECK(UpdateWork(spec, {}, 0).state_bytes - muon == doctest::Approx(4 * weights).epsilon(0.02));
}

}  // namespace titanite::test
