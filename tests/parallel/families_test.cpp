// Qwen3.5 and Llama's near relatives take the same steps as transformers, in every layout.
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

void check_family(const std::string& name, int ranks, const std::string& flags) {
    INFO(flags);
    ReferenceCase(name).check_training(ranks, words_of(flags));
}

// Returns the tensors that it has added.
WeightMap add_mtp(const fs::path& model) {
    const WeightMap mtp{{"mtp.fc.weight", {"BF16", {2, 2}, {1, -2, 0.5F, 3}}},
                        {"mtp.norm.weight", {"F32", {3}, {0.1F, 0.2F, 0.3F}}}};
    WeightMap weights = read_weights(model);
    weights.insert(mtp.begin(), mtp.end());
    write_weights(model / "model.safetensors", weights);
    return mtp;
}

}  // namespace

TEST_CASE("families: Qwen3.5 along each axis") {
    for (const char* flags : {"--fsdp 2", "--tp 2", "--cp 2", "--pp 2", "--ep 2"})
        check_family("qwen35-moe-text", 2, flags);
    check_family("qwen35-vl", 3, "--place vision=0 embedding=0 --tp 2");
}

TEST_CASE("families: mixed layouts") {
    check_family("qwen35-vl", 8, "--tp 2 --cp 2 --pp 2 --vision-tp 2 --pp-schedule zbv --recompute selective");
    check_family("qwen35-moe", 4, "--tp 4 --ep 2 --recompute full");  // more ranks than attention has key heads
    check_family("qwen35-text", 4, "--cp 2 --fsdp 2 --micro-tokens 150");
    check_family("tuned/lora-qwen35", 4, "--tp 2 --cp 2");
    check_family("qwen2", 4, "--tp 4");
    check_family("mistral", 4, "--tp 2 --cp 2");
    check_family("smollm3", 4, "--pp 2 --cp 2");
}

TEST_CASE("slow: Qwen3.5 and Llama's relatives in many layouts, in both types" * doctest::skip()) {
    for (const std::string dtype : {" --dtype fp32", " --dtype bf16"}) {
        for (const char* name :
             {"qwen35-vl", "qwen35-moe", "qwen35-moe-text", "qwen35-text", "qwen2", "mistral", "smollm3"}) {
            for (const char* flags :
                 {"--dp 2 --tp 2", "--fsdp 2 --cp 2 --recompute selective", "--pp 2 --tp 2 --recompute full"})
                check_family(name, 4, flags + dtype);
        }
        check_family("qwen35-moe", 16, "--fsdp 2 --tp 2 --cp 2 --pp 2 --ep 4 --vision-tp 2" + dtype);
        check_family("qwen35-vl", 10, "--pp-schedule interleaved --pp 2" + dtype);
        check_family("qwen35-moe-text", 12, "--ep 4" + dtype);  // ranks without samples
    }
}

TEST_CASE("families: Qwen3.5 resumes in another layout") {
    const ReferenceCase reference("qwen35-moe-text");
    const Scratch scratch;
    const Words train = reference.train_words(scratch / "run") + Words{"--resume"};
    succeed(train + words_of("--time-limit 0 --tp 2 --cp 2"), 4);
    succeed(train + words_of("--time-limit 0 --ep 2"), 2);
    check_mentions(succeed(train).errors, {"resuming after step 2"});
    reference.check_run(scratch / "run", false);
}

TEST_CASE("families: a text model loads under the names that it had inside a vision model") {
    const ReferenceCase reference("qwen35-text");
    const Scratch scratch;
    const fs::path model = scratch.copy(reference.folder / "model", "model");
    WeightMap nested;
    for (const auto& [name, weights] : read_weights(model))
        nested[name.starts_with("model.") ? "model.language_model" + name.substr(5) : name] = weights;
    write_weights(model / "model.safetensors", nested);
    succeed(reference.train_words(scratch / "run") + Words{"--model", model});
    reference.check_run(scratch / "run", false);
}

TEST_CASE("families: generate gives the greedy answer from a cached state, and within a window") {
    for (const char* name : {"qwen35-text", "qwen35-moe", "qwen35-moe-text", "qwen2", "mistral", "smollm3"}) {
        INFO(name);
        const ReferenceCase reference(name);
        CHECK(succeed(reference.generate_words()).out == reference.greedy_answer());
    }
}

TEST_CASE("families: the tensors for multi-token prediction are saved and exported as they came") {
    const Scratch scratch;
    const fs::path model = scratch.copy(fixture("qwen35-text/model"), "model");
    const WeightMap mtp = add_mtp(model);
    const Words flags{"--model", model, "--steps", "1", "--save-every", "1"};
    succeed(ReferenceCase("qwen35-text").train_words(scratch / "run") + flags);
    succeed({"export", "--checkpoint", scratch / "run", "--out", scratch / "exported", "--save-dtype", "bf16"});
    for (const char* folder : {"run/model", "exported"}) {
        const WeightMap saved = read_weights(scratch / folder);
        for (const auto& entry : mtp) CHECK((saved.at(entry.first) == entry.second));
    }
    fs::remove_all(model);
    check_mentions(succeed({"export", "--checkpoint", scratch / "run", "--out", scratch / "without"}).errors,
                   {"multi-token prediction are left out"});

    add_mtp(scratch.copy(fixture("qwen2/model"), "model"));
    check_refused(ReferenceCase("qwen2").train_words(scratch / "other") + flags, {"mtp.fc.weight has no place"});
}

TEST_CASE("families: Qwen3.5 starts from scratch as in transformers, whatever the layout") {
    const Scratch scratch;
    const auto first_weights = [&](const std::string& out, int ranks, const std::string& flags) {
        succeed(ReferenceCase("qwen35-text").train_words(scratch / out) +
                    words_of("--init scratch --lr 0 --steps 1 " + flags),
                ranks);
        return read_weights(scratch / out / "model");
    };
    const WeightMap alone = first_weights("alone", 1, "");
    CHECK((alone == first_weights("split", 2, "--tp 2")));
    for (const auto& entry : alone) {
        INFO(entry.first);
        const auto [least, most] = std::ranges::minmax(entry.second.values);
        if (entry.first.ends_with("A_log")) {
            CHECK((least > std::log(0.01) && least < most && most < std::log(16.0)));
        } else if (entry.second.shape.size() == 1) {
            const float start = entry.first.find("linear_attn") != std::string::npos ? 1 : 0;
            CHECK((least == start && most == start));
        }
    }
}

TEST_CASE("families: a layout must divide the delta net's key heads") {
    const Scratch scratch;
    const fs::path model = scratch.copy(fixture("qwen35-text/model"), "model");
    patch_json(model / "config.json", R"({"linear_num_key_heads": 3})");
    check_refused(Words{"plan", "--model", model} + words_of("--ranks 2 --cp 2"), {"delta net's 3 key heads"});
}

}  // namespace titanite::test
