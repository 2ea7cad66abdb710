// Each folder of tests/fixtures/inputs is a kind of input that users bring, with the tokens that it must give.
#include "commands/flags/command_line.h"
#include "commands/setup/model_source.h"
#include "commands/setup/open_data.h"
#include "tests/support/program.h"

namespace titanite::test {

TEST_CASE("inputs: every kind gives transformers' tokens and labels, and Pillow's pixels, without a warning") {
    int kinds = 0;
    for (const fs::path& folder : fs::directory_iterator(fixture("inputs"))) {
        INFO(folder.filename().string());
        kinds++;
        const Json expected = read_json(folder / "expected.json");
        const Scratch scratch;
        const fs::path model = scratch.copy(fixture(expected["case"]) / "model", "model");
        if (fs::exists(folder / "model")) fs::copy(folder / "model", model);
        patch_json(model / "tokenizer_config.json", expected.value("tokenizer_config", Json::object()).dump());

        const Words words =
            Words{"titanite", "inspect", "--model", model, "--data", folder / expected["data"].get<std::string>()} +
            words_of(expected["flags"]);
        std::vector<const char*> arguments;
        for (const std::string& word : words) arguments.push_back(word.c_str());
        const Settings settings = parse_command_line(static_cast<int>(arguments.size()), arguments.data()).settings;
        const ModelSource source(settings.model, Command::inspect);
        const Dataset dataset = open_dataset(settings.data, source.encoder);
        REQUIRE(dataset.size() == expected["samples"].size());
        for (int64_t index = 0; index < dataset.size(); index++) {
            const Sample sample = source.encoder.encode(dataset.read(index));
            CHECK(Json(sample.input_ids) == expected["samples"][index]["input_ids"]);
            CHECK(Json(sample.labels) == expected["samples"][index]["labels"]);
            CHECK(sample.warnings == Words{});
            if (!expected.contains("same_as")) continue;
            int64_t bytes = 0;
            CHECK(read_image(sample.images.at(0).source, bytes).rgb == read_image(folder / "plain.png", bytes).rgb);
        }
    }
    CHECK(kinds >= 31);
}

}  // namespace titanite::test
