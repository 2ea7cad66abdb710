// Hugging Face folders, in and out.
#include "model/io/save.h"
#include "model/io/weights.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

// A copy of a case's model that a test can spoil, and a run of one step that leaves the weights as they are.
struct ModelCopy {
    explicit ModelCopy(const std::string& name)
        : reference(name), model(scratch.copy(reference.folder / "model", "model")) {}

    Words train(const Words& flags = {}) const {
        return reference.words("train") +
               Words{"--model", model, "--out", scratch / "run", "--steps", "1", "--lr", "0"} + flags;
    }

    template <class Change>
    void change_weights(const Change& change) const {
        edit_weights(model / "model.safetensors", change);
    }

    Scratch scratch;
    ReferenceCase reference;
    fs::path model;
    fs::path saved = scratch / "run/model";
};

}  // namespace

TEST_CASE("checkpoint: comes out as it went in, with its names, orientation, types and other files") {
    for (const std::string& name : case_names) {
        INFO(name);
        const ModelCopy copy(name);
        copy.scratch.write("model/LICENSE", "terms");
        copy.scratch.write("model/pytorch_model.bin", "stale");
        succeed(copy.train(), 3);
        CHECK((read_weights(copy.saved) == read_weights(copy.model)));
        Json config = read_json(copy.saved / "config.json"), given = read_json(copy.model / "config.json");
        if (config.contains("text_config")) {  // which must agree with the top
            CHECK(config["text_config"].value("tie_word_embeddings", false) ==
                  given.value("tie_word_embeddings", false));
            for (Json* each : {&config, &given}) (*each)["text_config"].erase("tie_word_embeddings");
        }
        CHECK(config == given);
        for (const char* file : {"LICENSE", "tokenizer.json"})
            CHECK((read_file(copy.saved / file) == read_file(copy.model / file)));
        CHECK_FALSE(fs::exists(copy.saved / "pytorch_model.bin"));
        CHECK_FALSE(fs::exists(copy.saved / "model.safetensors.index.json"));
    }
}

TEST_CASE("checkpoint: a large model is saved in shards, with an index") {
    const ModelCopy copy("llama");
    const auto device = Device::cpu(64 << 20, 1);
    Mesh alone(*device);
    Model model({ModelConfig::load(copy.model, true)}, alone);
    const HfWeights input(copy.model);
    load_weights(model, {&input});
    save_model(model, World(), {read_model_files(copy.model), input.types(), "", 400'000}, Adapter(model.spec()),
               copy.saved);

    CHECK(fs::exists(copy.saved / "model-00003-of-00003.safetensors"));
    CHECK((read_weights(copy.saved) == read_weights(copy.model)));
    CHECK(HfWeights(copy.saved).names() == input.names());
    CHECK(read_json(copy.saved / weights_index_file)["metadata"]["total_size"] == 4 * model.parameters().count());
}

TEST_CASE("checkpoint: the saved type and pixel limits are brought up to date") {
    const ModelCopy copy("vl-moe");
    succeed(copy.train({"--save-dtype", "bf16", "--max-pixels", "4096"}));
    CHECK(read_weights(copy.saved).at("lm_head.weight").dtype == "BF16");
    CHECK(read_json(copy.saved / "config.json")["text_config"]["dtype"] == "bfloat16");
    CHECK(read_json(copy.saved / "preprocessor_config.json")["size"]["longest_edge"] == 4096);
}

TEST_CASE(
    "checkpoint: a square expert matrix in the published layout is read by its partner's shape, and not saved so") {
    const ModelCopy copy("vl-odd");  // gate_up_proj is square
    const Words eval = copy.reference.words("eval") + Words{"--model", copy.model, "--json"};
    const std::string before = succeed(eval).out;
    copy.change_weights([](WeightMap& weights) {
        for (auto& [name, tensor] : weights) {
            if (name.find(".experts.") == std::string::npos) continue;
            const std::vector<float> values = tensor.values;
            const int64_t rows = tensor.shape[1], columns = tensor.shape[2];
            for (int64_t i = 0; i < std::ssize(values); i++)
                tensor.values[i - i % (rows * columns) + i % columns * rows + i / columns % rows] = values[i];
            std::swap(tensor.shape[1], tensor.shape[2]);
        }
    });
    CHECK(succeed(eval).out == before);
    succeed(copy.train(), 3);
    CHECK((read_weights(copy.saved) == read_weights(copy.reference.folder / "model")));
}

TEST_CASE("checkpoint: a tied table that is stored twice stays tied, and is saved twice") {
    const ModelCopy copy("qwen3");
    copy.change_weights([](WeightMap& weights) { weights["lm_head.weight"] = weights["model.embed_tokens.weight"]; });
    succeed(copy.train({"--lr", "0.01"}), 2);
    const WeightMap saved = read_weights(copy.saved);
    CHECK((saved.at("lm_head.weight") == saved.at("model.embed_tokens.weight")));
    CHECK((saved.at("lm_head.weight") != read_weights(copy.model).at("lm_head.weight")));

    copy.change_weights([](WeightMap& weights) { weights["lm_head.weight"].values.back() += 1; });
    check_refused(copy.train({"--out", copy.scratch / "other"}), {"rank 1: ", "tie_word_embeddings"}, 2);
}

TEST_CASE("checkpoint: faults are named before any training") {
    const ModelCopy copy("vl-moe");
    const fs::path shard = copy.model / "model-00002-of-00003.safetensors";
    SUBCASE("a missing shard, said once by three ranks") {
        fs::remove(shard);
        check_refused(copy.train(), {shard, "missing"}, 3);
    }
    SUBCASE("a cut shard") {
        fs::resize_file(shard, fs::file_size(shard) - 1);
        check_refused(copy.train(), {shard, "cut off"});
    }
    SUBCASE("a shard from another checkpoint") {
        write_weights(shard, {{"other", {"F32", {1}, {0}}}});
        check_refused(copy.train(), {shard, "lacks tensor"});
    }
    SUBCASE("a wrong shape") {
        patch_json(copy.model / "config.json", R"({"text_config": {"vocab_size": 520}})");
        check_refused(copy.train(), {"embed_tokens.weight has shape [512, 32]", "[520, 32]"});
    }
    SUBCASE("more layers than the config has") {
        patch_json(copy.model / "config.json", R"({"text_config": {"num_hidden_layers": 3}})");
        check_refused(copy.train(), {"layers.3.", "has no place"});
    }
    SUBCASE("fewer layers than the config has") {
        patch_json(copy.model / "config.json", R"({"text_config": {"num_hidden_layers": 5}})");
        check_refused(copy.train(), {"layers.4.", "is missing"});
    }
    SUBCASE("no weights") {
        fs::remove(copy.model / "model.safetensors.index.json");
        check_refused(copy.train(), {"--init scratch"});
    }
    SUBCASE("an image processor for other patches") {
        patch_json(copy.model / "preprocessor_config.json", R"({"patch_size": 14})");
        check_refused(copy.train(), {"patch_size"});
    }
    CHECK_FALSE(fs::exists(copy.scratch / "run"));
}

TEST_CASE("checkpoint: from scratch, the seed alone decides the weights") {
    const ModelCopy copy("vl-moe");
    for (const fs::directory_entry& entry : fs::directory_iterator(copy.reference.folder / "model")) {
        const std::string name = entry.path().filename();
        if (name != "config.json" && !name.starts_with("tokenizer")) fs::remove(copy.model / name);
    }
    const auto initial = [&](int ranks, const std::string& seed) {
        fs::remove_all(copy.scratch / "run");
        succeed(copy.train({"--init", "scratch", "--seed", seed, "--batch-size", "2"}), ranks);
        return read_weights(copy.saved);
    };
    const WeightMap weights = initial(1, "7");
    CHECK((initial(3, "7") == weights));
    CHECK((initial(1, "8") != weights));
    CHECK(read_json(copy.saved / "preprocessor_config.json")["patch_size"] == 8);

    CHECK(weights.at("model.language_model.norm.weight").values == std::vector<float>(32, 1));
    CHECK(weights.at("model.visual.merger.norm.bias").values == std::vector<float>(32, 0));
    const std::vector<float>& head = weights.at("lm_head.weight").values;
    CHECK((head != weights.at("model.language_model.embed_tokens.weight").values));
    double sum = 0, squares = 0;
    for (const float value : head) sum += value, squares += value * value;
    CHECK(std::abs(sum / head.size()) < 5e-4);
    CHECK(std::abs(std::sqrt(squares / head.size()) - 0.02) < 4e-4);
}

TEST_CASE("checkpoint: without tokenizer_config.json, a document ends with the config's token") {
    const ModelCopy copy("llama");
    fs::remove(copy.model / "tokenizer_config.json");
    const Outcome outcome = succeed(copy.reference.words("inspect") + Words{"--model", copy.model, "--json"});
    CHECK(outcome.json_lines()[0]["input_ids"] == copy.reference.expected["samples"][0]["input_ids"]);
}

TEST_CASE("checkpoint: a hub name is looked up in the local cache") {
    const Scratch cache;
    const ReferenceCase reference("llama");
    cache.write("hub/models--acme--small/refs/main", "abc123");
    const fs::path snapshot = cache / "hub/models--acme--small/snapshots/abc123";
    fs::create_directories(snapshot);
    for (const fs::directory_entry& entry : fs::directory_iterator(reference.folder / "model"))
        fs::create_symlink(entry.path(), snapshot / entry.path().filename());
    const Words environment{"HF_HUB_CACHE=", "HUGGINGFACE_HUB_CACHE=", "HF_HOME=" + cache.path().string()};
    succeed(reference.train_words(cache / "run") + Words{"--model", "acme/small", "--steps", "1"}, 1, environment);
    CHECK(fs::is_regular_file(fs::symlink_status(cache / "run/model/tokenizer.json")));
    check_refused(reference.words("eval") + Words{"--model", "acme/absent"}, {"hf download acme/absent"});
}

TEST_CASE("checkpoint: a loss that is not finite stops the run before the update") {
    const ModelCopy copy("qwen3");
    copy.change_weights([](WeightMap& weights) {
        weights["model.layers.2.mlp.up_proj.weight"].values.assign(
            weights["model.layers.2.mlp.up_proj.weight"].values.size(), 3e38);
    });
    for (const char* dtype : {"fp32", "bf16"}) {
        fs::remove_all(copy.scratch / "run");
        const Outcome outcome = attempt(copy.train({"--dtype", dtype}), 2);
        CHECK(outcome.status == 1);
        check_mentions(outcome.errors, {"step 1", "not finite"});
        CHECK(read_file(copy.scratch / "run/metrics.jsonl").empty());
        CHECK_FALSE(fs::exists(copy.saved));
    }
}

}  // namespace titanite::test
