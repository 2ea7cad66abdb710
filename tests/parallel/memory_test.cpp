// The null device knows a step's memory, and FSDP divides it.
#include "model/memory.h"

#include "core/random.h"
#include "model/step.h"
#include "tests/support/observer.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

ModelSpec spec_of(const fs::path& folder, DType dtype) {
    ModelSpec spec{.config = ModelConfig::load(folder, true), .dtype = dtype};
    if (spec.config.vision) spec.images = ImageProcessor::load(folder, {});
    return spec;
}

std::vector<SampleShape> first_batch(const ReferenceCase& reference) {
    std::vector<SampleShape> shapes;
    for (const Json& sample : succeed(reference.words("inspect") + Words{"--json"}).json_lines()) {
        const Json& labels = sample["labels"];
        SampleShape& shape = shapes.emplace_back();
        shape.tokens = std::ssize(labels);
        shape.labels = shape.tokens - std::count(labels.begin(), labels.end(), no_label);
        for (const Json& image : sample["images"]) shape.images.push_back({{image["grid"][0], image["grid"][1]}});
    }
    shapes.resize(reference.expected["flags"]["batch-size"]);
    return shapes;
}

}  // namespace

TEST_CASE("memory: the null device's peak equals the real one, on every rank") {
    struct Run {
        std::string name, dtype;
        int ranks, micro_tokens;
    };
    for (const Run& run : {Run{"vl-dense", "fp32", 1, 2048},
                           {"vl-moe", "bf16", 1, 200},
                           {"vl-moe", "fp32", 3, 150},
                           {"qwen3", "bf16", 2, 2048}}) {
        INFO(run.name, " in ", run.dtype);
        const ReferenceCase reference(run.name);
        const Scratch scratch;
        succeed(reference.train_words(scratch / "run") +
                    Words{"--steps", "1", "--dtype", run.dtype, "--micro-tokens", std::to_string(run.micro_tokens)},
                run.ranks);
        const Json ranks = read_lines(scratch / "run/metrics.jsonl")[0]["ranks"];
        const ModelSpec spec = spec_of(reference.folder / "model", run.dtype == "bf16" ? DType::bf16 : DType::fp32);
        const BatchPlan plan = plan_batch(first_batch(reference), run.ranks, run.micro_tokens);
        for (int rank = 0; rank < run.ranks; rank++)
            CHECK(ranks[rank]["peak_bytes"] == DryRun(spec, {.fsdp = run.ranks}, rank).step(plan).peak);
    }
}

TEST_CASE("flops: a step's matmuls are 6 for each weight and token, and attention's") {
    const ModelSpec spec = spec_of(fixture("llama/model"), DType::bf16);
    const DecoderConfig& c = spec.config.decoder;
    const auto device = Device::null(Backend::cuda);
    Mesh mesh(*device);
    Model model(spec, mesh);
    run_batch(model, plan_batch({{100, 30}}, 1, 100), {});
    const int64_t layer_weights = c.width * (2 * (c.heads + c.key_heads) * c.head_size + 3 * c.mlp_width);
    const int64_t attention = 12 * (100 * 101 / 2) * c.heads * c.head_size;
    CHECK(device->take_matmul_flops() ==
          c.layers * (6 * layer_weights * 100 + attention) + 6 * c.vocabulary * c.width * 30);
}

TEST_CASE("memory: the presets have their published sizes, and FSDP divides them") {
    const std::map<std::string, int64_t> sizes{
        {"qwen3-vl-2b", 2'127'532'032},       {"qwen3-vl-4b", 4'437'815'808}, {"qwen3-vl-8b", 8'767'123'696},
        {"qwen3-vl-30b-a3b", 31'070'754'032}, {"qwen3.5-0.8b", 852'985'920},  {"qwen3.5-9b", 9'409'813'744},
        {"qwen3.5-35b-a3b", 35'107'181'936},  {"llama-3.2-1b", 1'235'814'400}};
    const Scratch scratch;
    for (const auto& [name, size] : sizes) {
        succeed({"new", "--model", name, "--out", scratch / name});
        const auto device = Device::null();
        Mesh mesh(*device, {.fsdp = 8}, 5);
        Model model(spec_of(scratch / name, DType::bf16), mesh);
        CHECK(model.parameters().count() == size);
        CHECK(model.parameters().kept_elements() < size / 8 + size / 1000);
    }
    const ModelSpec spec = spec_of(scratch / "qwen3-vl-8b", DType::bf16);
    const auto peak = [&](int ranks) {
        return DryRun(spec, {.fsdp = ranks}, 0).step(plan_batch({{64, 63}}, ranks, 64)).peak;
    };
    // Beside its shard, a rank holds the largest block whole: weights, gradients and the other ranks' parts of those.
    const int64_t head = spec.config.decoder.vocabulary * spec.config.decoder.width;
    CHECK(peak(8) < peak(1) / 8 + 14 * head);
}

TEST_CASE("memory: activations grow linearly with a sample's length") {
    const ModelSpec spec = spec_of(fixture("qwen3/model"), DType::fp32);
    const auto peak = [&](int64_t tokens) {
        return DryRun(spec, {}, 0).step(plan_batch({{tokens, tokens}}, 1, 1)).peak;
    };
    CHECK(peak(65536) <= 16 * peak(4096));
}

TEST_CASE("memory: a rank without samples or images makes the same collectives as the others") {
    const ModelSpec spec = spec_of(fixture("vl-moe/model"), DType::fp32);
    const BatchPlan plan = plan_batch({{40, 10, {{{4, 6}}}}, {30, 5}}, 3, 100);
    std::vector<Words> calls(3);
    for (int rank = 0; rank < 3; rank++) {
        const auto device = Device::null();
        Observer observer(*device, [&](const OpInfo& op) {
            const std::string name = op.name;
            if (name == "all_gather" || name == "reduce_scatter")
                calls[rank].push_back(name + std::to_string(op.reads[0]->bytes()));
        });
        Mesh mesh(*device, {.fsdp = 3}, rank);
        Model model(spec, mesh);
        run_batch(model, plan, {});
    }
    CHECK(calls[0].size() > 30);
    CHECK(calls[1] == calls[0]);
    CHECK(calls[2] == calls[0]);
}

TEST_CASE("memory: micro-batches shrink to fit, and train the same") {
    ReferenceCase("qwen3").check_training(1, {"--max-memory", "0.012", "--micro-tokens", "100000"});
    check_refused({"generate", "--model", fixture("qwen3/model"), "--prompt", "a", "--max-new-tokens", "9999999",
                   "--max-memory", "1"},
                  {"--max-new-tokens"});
}

TEST_CASE("memory: what cannot fit is refused, and the advice works") {
    const ReferenceCase reference("vl-dense");
    const Scratch scratch;
    const Words train{"train", "--model", reference.folder / "model", "--out", scratch / "run"};
    check_refused(train + Words{"--max-memory", "0.001", "--data", reference.folder / "data.jsonl"},
                  {"needs at least", "1.0 MiB"});

    const auto follow_advice = [&](const Words& words, const std::string& flag) {
        const Outcome refused = attempt(words);
        CHECK(refused.status == 2);
        check_mentions(refused.errors, {".jsonl:1: ", "cannot fit in memory; ", flag});
        const int64_t value = std::stoll(refused.errors.substr(refused.errors.find(flag) + flag.size()));
        succeed(words + Words{flag, std::to_string(value), "--out", scratch / flag});
    };
    const Json text{{"text", std::string(5000, '7')}};
    follow_advice(train + Words{"--max-memory", "0.02", "--data", scratch.write("long.jsonl", json_line(text))},
                  "--max-tokens");
    follow_advice(train + Words{"--max-memory", "0.02", "--data", scratch / "long.jsonl"}, "--seq-len");
    const fs::path picture = scratch.write("picture.jsonl", read_lines(reference.folder / "data.jsonl")[0].dump());
    const fs::path large = scratch.copy(reference.folder / "model", "large");
    patch_json(large / "preprocessor_config.json", R"({"size": {"shortest_edge": 4000000, "longest_edge": 5000000}})");
    follow_advice(
        train + Words{"--max-memory", "0.02", "--model", large, "--data", picture, "--media-root", reference.folder},
        "--max-pixels");
}

TEST_CASE("memory: every mixture of text and images that the limit admits fits") {
    const ModelSpec spec = spec_of(fixture("vl-moe/model"), DType::bf16);
    const int64_t memory = 24 << 20, merge = spec.config.vision->merge;
    const Random random(0, "mixtures");
    uint64_t draws = 0;
    const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random.bits(draws++) % most) + 1; };
    for (const Layout& layout : {Layout{}, Layout{.fsdp = 2, .recompute = Recompute::full}, Layout{.cp = 2}}) {
        const MemoryLimit limit = find_memory_limit(spec, layout, 0, {}, memory, 12).limit;
        REQUIRE(limit.patch_weight > 0);
        int64_t highest = 0;
        for (int trial = 0; trial < 15; trial++) {
            std::vector<SampleShape> samples;
            while (samples.size() < 12) {
                SampleShape sample{up_to(limit.tokens / 2)};
                sample.labels = sample.tokens;
                if (up_to(3) > 1) sample.images = {{{merge, merge * up_to(sample.tokens)}}};
                if (limit.admits(sample)) samples.push_back(sample);
            }
            const BatchPlan plan = plan_batch(samples, layout.data_ranks(), 1 << 20, 1, limit);
            highest = std::max(highest, DryRun(spec, layout, 0).step(plan).peak);
        }
        CHECK(highest <= memory);
        CHECK(highest > memory * 3 / 4);  // and the limit wastes little
    }
}

}  // namespace titanite::test
