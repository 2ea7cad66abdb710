// Every layout takes the same steps as transformers.
#include <sstream>

#include "tests/support/reference_case.h"

namespace titanite::test {

TEST_CASE("reference: fp32 on 1 rank") {
    for (const std::string& name : case_names) ReferenceCase(name).check_training(1);
}

TEST_CASE("reference: fp32 on 2 ranks") {
    for (const std::string& name : case_names) ReferenceCase(name).check_training(2);
}

TEST_CASE("reference: fp32 on 3 ranks") {
    for (const std::string& name : case_names) ReferenceCase(name).check_training(3);
}

TEST_CASE("reference: bf16 on 1 rank") {
    for (const std::string& name : case_names) ReferenceCase(name).check_training(1, {"--dtype", "bf16"});
}

TEST_CASE("reference: bf16 on 3 ranks") { ReferenceCase("vl-dense").check_training(3, {"--dtype", "bf16"}); }

// A processor with AMX would otherwise never use them.
TEST_CASE("reference: bf16 by our own matmuls, with oneDNN held back") {
    for (const char* name : {"vl-dense", "vl-odd"})
        ReferenceCase(name).check_training(1, {"--dtype", "bf16"}, {"DNNL_MAX_CPU_ISA=AVX2"});
}

TEST_CASE("reference: more ranks than samples") { ReferenceCase("vl-moe").check_training(11); }

TEST_CASE("reference: any size of micro-batch, and any number of threads") {
    ReferenceCase("vl-dense").check_training(1, {"--micro-tokens", "1", "--threads", "3"});
    ReferenceCase("vl-moe").check_training(3, {"--micro-tokens", "150"});
    ReferenceCase("qwen3").check_training(2, {"--micro-tokens", "1", "--fsdp", "2"});
}

TEST_CASE("reference: inspect gives the tokens and labels") {
    for (const std::string& name : case_names) {
        INFO(name);
        const ReferenceCase reference(name);
        const std::vector<Json> samples = succeed(reference.words("inspect") + Words{"--json"}).json_lines();
        REQUIRE(samples.size() == reference.expected["samples"].size());
        for (size_t i = 0; i < samples.size(); i++) {
            for (const char* key : {"input_ids", "labels"})
                CHECK(samples[i][key] == reference.expected["samples"][i][key]);
        }
    }
}

TEST_CASE("reference: generate gives the greedy answer") {
    for (const char* name : {"qwen3-moe", "vl-odd"}) {
        const ReferenceCase reference(name);
        CHECK(succeed(reference.generate_words()).out == reference.greedy_answer());
    }
}

TEST_CASE("reference: eval counts each sample once, on any number of ranks") {
    const ReferenceCase reference("vl-moe");
    const Scratch scratch;
    std::istringstream all(read_file(reference.folder / "data.jsonl"));
    std::string first_batch;
    std::string line;
    for (int i = 0; i < 8 && std::getline(all, line); i++) first_batch += line + "\n";
    const Words words{"eval",         "--json",
                      "--model",      reference.folder / "model",
                      "--data",       scratch.write("8.jsonl", first_batch),
                      "--media-root", reference.folder,
                      "--batch-size", "7"};
    const Json& step = reference.expected["steps"][0];
    for (const int ranks : {1, 3}) {
        const std::vector<Json> printed = succeed(words, ranks).json_lines();
        REQUIRE(printed.size() == 1);
        CHECK(printed[0]["samples"] == 8);
        CHECK(printed[0]["label_tokens"] == step["label_tokens"]);
        CHECK(std::abs(printed[0]["loss"].get<double>() / step["loss"].get<double>() - 1) < 6e-6);
    }
}

TEST_CASE("reference: in bf16, a wrong ViT cannot hide behind a right decoder") {
    for (const std::string name : {"vl-dense", "vl-moe"}) {
        INFO(name);
        const ReferenceCase reference(name);
        const Scratch scratch;
        succeed(reference.train_words(scratch / "run") + words_of("--dtype bf16 --lr-scale vision=0.1 merger=0.1"));
        auto errors = update_errors(read_weights(reference.folder / "model"),
                                    read_weights(reference.results / "expected.safetensors"),
                                    read_weights(scratch / "run/model"), true);
        CHECK(errors.at("*visual.*") > reference.update_tolerance(true));
    }
    // An error that the decoder's tensors would water down, if all were taken together.
    const ReferenceCase reference("vl-dense");
    const WeightMap initial = read_weights(reference.folder / "model"),
                    right = read_weights(reference.results / "expected.safetensors");
    WeightMap wrong = right;
    for (auto& [name, tensor] : wrong) {
        for (size_t i = 0; i < tensor.values.size() && name.starts_with("model.visual."); i++)
            tensor.values[i] += 0.125F * (initial.at(name).values[i] - tensor.values[i]);
    }
    for (const auto& entry : update_errors(initial, right, wrong, true))
        CHECK_MESSAGE((entry.second > reference.update_tolerance(true)) == (entry.first == "*visual.*"), entry.first);
}

}  // namespace titanite::test
