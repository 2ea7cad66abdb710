// titanite export: from a checkpoint to a Hugging Face folder.
#include "tests/commands/train/small_run.h"

namespace titanite::test {

TEST_CASE("export: gives the folder that the run saves, without the run's model") {
    for (const auto& [name, flags] : {std::pair{"vl-moe", "--tp 2 --ep 4 --max-pixels 4096"},
                                      {"qwen3-moe", "--pp 2"},
                                      {"vl-dense", "--init scratch --save-dtype fp32"}}) {
        INFO(std::string(name));
        const Scratch scratch;
        const fs::path model = scratch.copy(fixture(name) / "model", "input"), out = scratch / "run";
        scratch.write("input/manifest.json", "the model's own");
        succeed(ReferenceCase(name).words("train") + Words{"--model", model, "--out", out} +
                    words_of(flags + std::string(" --steps 1 --batch-size 2 --lr 0.01 --save-every 1")),
                4);
        fs::remove_all(model);
        succeed({"export", "--checkpoint", out, "--out", scratch / "a/export/"});
        REQUIRE(names_in(scratch / "a/export") == names_in(out / "model"));
        for (const std::string& file : names_in(out / "model"))
            CHECK_MESSAGE((read_file(scratch / "a/export" / file) == read_file(out / "model" / file)), file);
    }
}

TEST_CASE_FIXTURE(SmallRun, "export: wrong folders are named") {
    check_refused({"export", "--checkpoint", kept / "model", "--out", out}, {"step-100"});
    check_refused({"export", "--checkpoint", kept / "step-2", "--out", scratch.write("full/a", "").parent_path()},
                  {"already holds files"});
    check_refused({"export", "--checkpoint", kept / "step-2", "--out", scratch / "full/a/b"}, {"cannot create it"});
    check_refused({"generate", "--model", kept / "step-2", "--prompt", "a"}, {"titanite export"});
    fs::create_directory(out);
    succeed({"export", "--checkpoint", kept / "step-2", "--out", out, "--save-dtype", "bf16"});
    CHECK(read_weights(out).begin()->second.dtype == "BF16");
}

}  // namespace titanite::test
