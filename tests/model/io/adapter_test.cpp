// Adapters that PEFT wrote give its losses, train as they do there, and are saved as it saves them.
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

struct AdapterCase {
    explicit AdapterCase(const std::string& name)
        : reference("adapters/" + name), adapter(scratch.copy(reference.results / "adapter", "adapter")) {}

    Words train() const { return reference.train_words(out) + Words{"--adapter", adapter}; }
    bool is_quantized() const { return reference.expected["flags"].contains("quantize"); }

    double loss(const Words& flags, int ranks = 1) const {
        return succeed(reference.words("eval") + flags + Words{"--json"}, ranks).json_lines()[0]["loss"];
    }
    double loss_with(const fs::path& folder) const {
        return loss({"--adapter", folder, "--quantize", is_quantized() ? "nf4" : "none"});
    }
    doctest::Approx expected(const char* key) const {
        return doctest::Approx(reference.expected[key].get<double>()).epsilon(6e-6).scale(0);
    }

    void check_result() const {
        const Json& tolerance = reference.expected["tolerance"];
        const std::vector<Json> steps = read_lines(out / "metrics.jsonl");
        REQUIRE(steps.size() == reference.expected["steps"].size());
        for (size_t step = 0; step < steps.size(); step++) {
            for (const char* key : {"loss", "grad_norm"}) {
                CHECK(steps[step][key].get<double>() ==
                      doctest::Approx(reference.expected["steps"][step][key].get<double>())
                          .epsilon(tolerance[key])
                          .scale(0));
            }
        }
        const WeightMap trained = read_weights(reference.results / "expected.safetensors"),
                        saved = read_weights(out / "adapter");
        REQUIRE(saved.size() == trained.size());
        for (const auto& entry : update_errors(read_weights(adapter), trained, saved, false))
            CHECK_MESSAGE(entry.second <= tolerance["update"].get<double>(), entry.first);
    }

    // On two ranks, in one layout and then in another.
    void check_resuming(const char* first, const char* second) const {
        const Words words = train() + words_of("--save-every 2 --resume");
        succeed(words + words_of(first) + words_of("--steps 2"), 2);
        check_refused(words + Words{"--quantize", is_quantized() ? "none" : "nf4"}, {"--quantize"});
        succeed(words + words_of(second), 2);
        check_result();

        succeed({"export", "--checkpoint", out, "--out", scratch / "model"});
        CHECK((read_weights(scratch / "model") == read_weights(out / "model")));
        succeed({"export", "--checkpoint", out, "--adapter", "--out", scratch / "exported"});
        for (const char* file : {"adapter_config.json", "adapter_model.safetensors"})
            CHECK((read_file(scratch / "exported" / file) == read_file(out / "adapter" / file)));
    }

    template <class Change>
    void change_weights(const Change& change) const {
        edit_weights(adapter / "adapter_model.safetensors", change);
    }

    Scratch scratch;
    ReferenceCase reference;
    fs::path adapter;
    fs::path out = scratch / "run";
};

}  // namespace

TEST_CASE("adapter: PEFT's are scored, trained, saved and merged as PEFT does") {
    for (const fs::directory_entry& entry : fs::directory_iterator(fixture("adapters"))) {
        INFO(entry.path().string());
        const AdapterCase one(entry.path().filename());
        CHECK(one.loss_with(one.adapter) == one.expected("loss_before"));
        succeed(one.train());
        one.check_result();
        CHECK(one.loss_with(one.out / "adapter") == one.expected("loss_after"));

        // The merged model is made from the original weights, whatever the run computed with.
        const double exact = one.is_quantized() ? one.loss({"--adapter", one.out / "adapter"})
                                                : one.reference.expected["loss_after"].get<double>();
        CHECK(one.loss({"--model", one.out / "model"}) == doctest::Approx(exact).epsilon(6e-6).scale(0));
        const Outcome by_config = succeed({"eval", "--config", one.out / "config.toml", "--json"});
        CHECK(by_config.json_lines()[0]["loss"].get<double>() == one.expected("loss_after"));
        if (!one.is_quantized()) continue;
        const Outcome merged =
            succeed({"eval", "--config", one.out / "config.toml", "--json", "--model", one.out / "model"});
        CHECK(merged.json_lines()[0]["loss"].get<double>() == doctest::Approx(exact).epsilon(6e-6).scale(0));
    }
}

TEST_CASE("adapter: one that unties a model whose family is tied by default says so in the saved config") {
    const ReferenceCase reference("smollm3");
    const Scratch scratch;
    const fs::path model = scratch.copy(reference.folder / "model", "model");
    patch_json(model / "config.json", R"({"tie_word_embeddings": null})");
    const Words train = reference.words("train") + Words{"--model", model} + words_of("--steps 1 --out");
    succeed(train + Words{scratch / "first"} + words_of("--lora-rank 2 --unfreeze embedding"));
    patch_json(scratch / "first/adapter/adapter_config.json", R"({"ensure_weight_tying": false})");
    succeed(train + Words{scratch / "second", "--adapter", scratch / "first/adapter"});
    CHECK(read_json(scratch / "second/model/config.json")["tie_word_embeddings"] == false);
}

TEST_CASE("adapter: a run from one resumes in another layout, and exports") {
    AdapterCase("all-linear").check_resuming("--ep 2", "--ep 2 --recompute full --micro-tokens 1");
}

TEST_CASE("slow: the other adapters resume in other layouts, and export" * doctest::skip()) {
    AdapterCase("patterns").check_resuming("--tp 2 --vision-tp 2", "--pp 2 --pp-schedule zbv");
    AdapterCase("delta-net").check_resuming("--tp 2 --ep 2", "--cp 2");
    AdapterCase("tied").check_resuming("--pp 2", "--tp 2");
}

TEST_CASE("adapter: experts and unfrozen parts are saved under PEFT's names, and generate applies them") {
    const AdapterCase one("tied");
    const Words train = one.reference.train_words(one.out) +
                        words_of("--lora-rank 3 --lora-targets o_proj,experts --unfreeze embedding");
    succeed(train);
    const Json config = read_json(one.out / "adapter/adapter_config.json");
    CHECK(config["target_parameters"] == Json{"down_proj", "gate_up_proj"});
    CHECK(config["modules_to_save"] == Json{"embed_tokens", "lm_head"});
    CHECK(config["ensure_weight_tying"] == true);
    const WeightMap by_peft = read_weights(one.adapter);
    for (const auto& entry : read_weights(one.out / "adapter"))
        CHECK_MESSAGE(by_peft.contains(entry.first), entry.first);

    const auto answer = [&](const Words& flags) {
        return succeed(ReferenceCase("vl-odd").generate_words() + flags).out;
    };
    CHECK(answer({"--adapter", one.out / "adapter"}) == answer({"--model", one.out / "model"}));
    CHECK(answer({"--adapter", one.out / "adapter"}) != answer({}));

    // Its own flags may stay in the command that goes on from it.
    succeed(train + Words{"--adapter", one.out / "adapter", "--out", one.scratch / "more", "--steps", "1"});
}

TEST_CASE("adapter: one with a pair of matrices for each expert, as with transformers 4") {
    const AdapterCase one("all-linear");
    one.change_weights([](WeightMap& weights) {
        constexpr int64_t experts = 48;
        for (const auto& [name, matrix] : WeightMap(weights)) {
            const size_t at = name.find("experts.lora_");
            if (at == name.npos) continue;
            weights.erase(name);
            const bool is_a = name.ends_with("lora_A.weight");  // of rank 1
            const int64_t size = std::ssize(matrix.values) / experts;
            for (int64_t expert = 0; expert < experts; expert++) {
                Weights& own =
                    weights[fmt::format("{}experts.{}.down_proj.{}", name.substr(0, at), expert, name.substr(at + 8))];
                own = {"F32", {is_a ? 1 : size, is_a ? size : 1}};
                for (int64_t i = 0; i < size; i++)
                    own.values.push_back(matrix.values[is_a ? expert * size + i : i * experts + expert]);
            }
        }
    });
    CHECK(one.loss_with(one.adapter) == one.expected("loss_before"));
}

TEST_CASE("adapter: what cannot be applied is refused by name") {
    const auto refused_with = [](const char* changes, std::initializer_list<std::string> parts) {
        const AdapterCase one("patterns");
        patch_json(one.adapter / "adapter_config.json", changes);
        check_refused(one.train(), parts);
    };
    refused_with(R"({"use_dora": true})", {"adapter_config.json: use_dora"});
    refused_with(R"({"a_later_variant": {"on": 1}})", {"a_later_variant"});
    refused_with(R"({"peft_type": "IA3"})", {"peft_type", "IA3"});
    refused_with(R"({"init_lora_weights": "pissa"})", {"init_lora_weights", "pissa"});
    refused_with(R"({"bias": "all"})", {"bias"});
    refused_with(R"({"target_modules": ["attn.qkv", "v_proj", "q_proj"]})", {"up_proj", "leaves out"});
    refused_with(R"({"layers_to_transform": 0})", {"layers.1.", "leaves out"});
    refused_with(R"({"r": 4})", {"lora_A.weight has shape [2, 32]", "[4, 32]"});
    refused_with(R"({"alpha_pattern": {"[": 2}})", {"alpha_pattern", "regular expression"});
    refused_with(R"({"modules_to_save": ["lm_head"]})", {"input_layernorm.weight differs"});

    const AdapterCase one("patterns");
    check_refused(one.train() + words_of("--lora-rank 8"), {"--lora-rank disagrees", "rank 2"});
    check_refused(one.train() + words_of("--freeze vision"), {"--freeze disagrees", "attn.qkv"});
    check_refused(one.train() + Words{"--model", fixture("llama/model")}, {"for another"});
    check_refused(one.train() + Words{"--adapter", one.scratch.path()}, {"give its adapter"});
    one.change_weights([](WeightMap& weights) { weights.begin()->second.values[0] = NAN; });
    check_refused(one.train(), {"not finite", "adapter is damaged"});
    one.change_weights([](WeightMap& weights) {
        weights["base_model.model.model.language_model.embed_tokens.lora_embedding_A"] = {"F32", {1, 1}, {0}};
    });
    check_refused(one.train(), {"lora_embedding_A", "cannot apply"});
    CHECK(!fs::exists(one.out));
}

}  // namespace titanite::test
