// Freezing and LoRA take the same steps as transformers and PEFT, and cost only what they must.
#include "commands/setup/choose_tuning.h"
#include "model/step.h"
#include "parallel/optim/optimizer.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

void check_case(const std::string& name, int ranks, const std::string& flags) {
    INFO(flags);
    ReferenceCase("tuned/" + name).check_training(ranks, words_of(flags));
}

// A step of vl-moe on the null device.
struct DryStep final : Watcher {
    explicit DryStep(const TuningSettings& settings, Backend backend = Backend::cpu) {
        spec.tuning = choose_tuning({.tuning = settings}, spec);
        const auto device = Device::null(backend);
        Mesh mesh(*device);
        Model model(spec, mesh);
        model.parameters().gather_replicated();
        Optimizer optimizer(model.parameters(), {});
        model.parameters().hold_gradients();
        kept_bytes = device->arena().peak();
        parameters = model.parameters().count();
        device->watchers.push_back(this);
        run_batch(model, plan_batch({SampleShape{20, 5, {{{4, 6}}}}}, 1, 1), {});
    }

    void before_kernel(const OpInfo& info) override {
        kernels[info.name]++;
        if (std::string_view(info.name).ends_with("matmul")) matmul_launches += info.gpu_launches;
    }

    ModelSpec spec{.config = ModelConfig::load(fixture("vl-moe/model"), true),
                   .images = ImageProcessor::load(fixture("vl-moe/model"), {}),
                   .dtype = DType::bf16};
    std::map<std::string, int64_t> kernels;
    int64_t matmul_launches = 0;
    int64_t kept_bytes = 0;
    int64_t parameters = 0;
};

}  // namespace

TEST_CASE("tuning: every case on one rank") {
    for (const fs::directory_entry& entry : fs::directory_iterator(fixture("tuned")))
        check_case(entry.path().filename(), 1, "");
    check_case("lora-all", 1, "--dtype bf16");
    check_case("only-table", 1, "--dtype bf16");  // frozen tensors must not be rounded
}

TEST_CASE("tuning: freezing, in layouts that cover every axis") {
    check_case("freeze-vision", 4, "--dp 2 --ep 2 --recompute full");
    check_case("freeze-vision", 3, "--place vision=1 --tp 2 --micro-tokens 1");
    check_case("only-vision", 2, "--pp 2 --micro-tokens 1");
    check_case("freeze-vision", 2, "--pp 2 --pp-schedule zbv --micro-tokens 1");
    check_case("only-vision", 4, "--place embedding=3 --cp 3");
    check_case("only-table", 4, "--pp 2 --pp-schedule interleaved --vision-tp 2");
    check_case("only-head", 4, "--pp 2 --ep 2 --fsdp-weights keep --micro-tokens 1");
}

TEST_CASE("tuning: LoRA, in layouts that cover every axis") {
    check_case("lora", 4, "--dp 2 --micro-tokens 100");
    check_case("lora", 5, "--place embedding=2 vision=2 --pp 2 --cp 2 --pp-schedule zbv --replicate *lora_A*");
    check_case("lora-q-v", 3, "--tp 3 --recompute selective");  // its one key head is not split
    check_case("lora-odd", 3, "--tp 3");
    check_case("lora-all", 4, "--tp 2 --vision-tp 2 --ep 2 --pp 2 --recompute full");
}

TEST_CASE("tuning: QLoRA, in a layout that cuts through NF4's blocks") {
    check_case("qlora-odd", 3, "--tp 3 --recompute full");
}

TEST_CASE("tuning: the backward pass stops where nothing earlier is trained") {
    DryStep full({}), merger({.freeze = {"vision"}}), head({.freeze = {"vision,merger,embedding,decoder,router"}});
    const int64_t layers = full.spec.config.decoder.layers;
    CHECK(full.kernels["attention_backward"] == layers + full.spec.config.vision->blocks);
    CHECK(merger.kernels["attention_backward"] == layers);
    CHECK(merger.kernels["gelu_backward"] == 1 + std::ssize(full.spec.config.vision->deepstack_taps));
    CHECK(head.kernels["attention_backward"] == 0);

    DryStep last({.lora_rank = 2, .lora_targets = {fmt::format("layers.{}.*.q_proj", layers - 1)}});
    CHECK(last.kernels["attention_backward"] == 1);
    CHECK(last.kernels["embedding_backward"] == 0);
    CHECK(last.kernels["grouped_matmul"] == 2 * layers + 2);  // none for the experts' gradients

    CHECK(last.kernels["lora_matmul"] == 1);  // nor for the input of q, k and v
    DryStep experts({.lora_rank = 2, .lora_targets = {fmt::format("layers.{}.*.experts", layers - 1)}});
    CHECK(experts.kernels["attention_backward"] == 0);
    CHECK(experts.kernels["norm_backward"] == 1);  // the head's

    // A frozen tensor has its bf16 weights, and nothing else.
    CHECK(full.kept_bytes > 18 * full.parameters);
    CHECK(last.kept_bytes < 3 * last.parameters);
}

// A matmul has one each for u, da and the term of dx, and a module one each for its term of y, du and db.
TEST_CASE("tuning: on a GPU, a matmul's adapters add three launches, and three for each module") {
    const auto launches = [](const std::vector<std::string>& targets) {
        std::vector<std::string> all{"layers.0.*.o_proj"};  // so that the backward pass goes as far in every case
        all.insert(all.end(), targets.begin(), targets.end());
        return DryStep({.lora_rank = 2, .lora_targets = all}, Backend::cuda).matmul_launches;
    };
    CHECK(launches({"layers.1.*.o_proj"}) - launches({}) == 3 + 3);
    CHECK(launches({"layers.1.*.q_proj", "layers.1.*.k_proj", "layers.1.*.v_proj"}) - launches({}) == 3 + 3 * 3);
}

TEST_CASE("tuning: routers that have no backward are still counted") {
    const Scratch scratch;
    const auto first_step = [&](const std::string& name) {
        succeed(ReferenceCase(name).train_words(scratch / name) + words_of("--steps 1 --moe-balance-loss 0.1"));
        return read_lines(scratch / name / "metrics.jsonl")[0];
    };
    const Json frozen = first_step("tuned/only-head"), full = first_step("qwen3-moe");
    for (const char* key : {"moe_balance_loss", "expert_load_max", "experts_idle"}) CHECK(frozen[key] == full[key]);
}

TEST_CASE("tuning: a run resumes in another layout, and exports its model and adapter") {
    for (const char* name : {"tuned/lora-all", "tuned/freeze-vision"}) {
        const ReferenceCase reference(name);
        const Scratch scratch;
        const Words train = reference.train_words(scratch / "run") + words_of("--save-every 2 --resume");
        succeed(train + words_of("--steps 2 --tp 2"), 2);
        check_refused(train + Words{"--freeze", "merger"}, {"--freeze"});
        succeed(train + words_of("--pp 2"), 2);
        reference.check_run(scratch / "run", false);

        succeed({"export", "--checkpoint", scratch / "run", "--out", scratch / "model"});
        CHECK(read_weights(scratch / "model") == read_weights(scratch / "run/model"));
        const Words adapter{"export", "--checkpoint", scratch / "run", "--adapter", "--out", scratch / "adapter"};
        if (!fs::exists(scratch / "run/adapter")) {
            check_refused(adapter, {"without --lora-rank"});
            continue;
        }
        succeed(adapter);
        for (const char* file : {"adapter_config.json", "adapter_model.safetensors"})
            CHECK(read_file(scratch / "adapter" / file) == read_file(scratch / "run/adapter" / file));
    }
}

TEST_CASE("tuning: the adapter's config names just the adapted modules, and the run says what it trains") {
    const Scratch scratch;
    const ReferenceCase reference("vl-dense");
    const Outcome outcome = succeed(reference.words("train") + Words{"--out", scratch / "run"} +
                                    words_of("--steps 1 --lora-rank 4 --lora-targets v_proj,layers.1.mlp.up_proj "
                                             "vision --freeze vision --lr-scale vision=2"));
    check_mentions(outcome.errors, {"--lr-scale vision=2 does nothing", "LoRA of rank 4 and alpha 8", "lr 0.0001"});
    const Json config = read_json(scratch / "run/adapter/adapter_config.json");
    CHECK(config["target_modules"] == Json{"1.mlp.up_proj", "v_proj"});
    CHECK(config["r"] == 4);
    CHECK(config["lora_alpha"].dump() == "8");
    CHECK(fs::equivalent(config["base_model_name_or_path"].get<std::string>(), reference.folder / "model"));
    check_refused({"generate", "--model", scratch / "run/adapter", "--prompt", "Hi"}, {"an adapter", "merged"});
}

TEST_CASE("tuning: every example fits its machine, with its own micro-batches") {
    int examples = 0;
    for (const fs::directory_entry& entry : fs::directory_iterator("examples")) {
        if (entry.path().extension() != ".toml") continue;
        INFO(entry.path().string());
        const Outcome outcome = succeed({"plan", "--config", entry.path(), "--json"});
        CHECK(outcome.json_lines()[0]["fits"] == true);
        CHECK_MESSAGE(outcome.errors.find("warning") == std::string::npos, outcome.errors);
        examples++;
    }
    CHECK(examples == 5);
}

TEST_CASE("tuning: what matches nothing, or leaves nothing, is refused with what there is") {
    const Scratch scratch;
    const auto refused = [&](const char* name, const char* flags, std::initializer_list<std::string> parts) {
        check_refused(ReferenceCase(name).train_words(scratch / "run") + words_of(flags), parts);
    };
    refused("llama", "--freeze embedding,decoder head", {"nothing to train", "embedding, decoder, head"});
    refused("qwen3", "--freeze decoder,head", {"nothing to train", "one tensor"});
    refused("llama", "--freeze vision", {"--freeze vision", "embedding, decoder, head"});
    refused("vl-dense", "--lr-scale router=2", {"--lr-scale router", "vision, merger, embedding, decoder, head"});
    refused("qwen3", "--lr-scale head=2 embedding=3", {"two rates", "one tensor"});
    for (const char* scale : {"--lr-scale head", "--lr-scale head=", "--lr-scale head=-1", "--lr-scale head=nan"})
        refused("llama", scale, {"PART=X"});
    refused("vl-moe", "--lora-rank 4 --lora-targets q_proj,gate", {"gate matches no", "k_proj, o_proj", "linear_fc1"});
    refused("qwen3", "--lora-rank 4 --lora-targets lm_head", {"tied"});
    refused("llama", "--lora-rank 4 --freeze decoder", {"nothing to train", "no adapters"});
    refused("llama", "--lora-rank 4 --lora-targets experts", {"experts matches no"});
    refused("llama", "--unfreeze head", {"--unfreeze needs --lora-rank"});
    refused("llama", "--lora-rank 4 --unfreeze decoder", {"nothing to adapt"});
    refused("llama", "--lora-rank 4 --unfreeze head --freeze head", {"both name head"});
    refused("llama", "--quantize nf4 --freeze head", {"--quantize nf4", "--lora-rank"});
    refused("llama", "--lora-alpha 4", {"needs --lora-rank"});
    CHECK(!fs::exists(scratch / "run"));
}

}  // namespace titanite::test
