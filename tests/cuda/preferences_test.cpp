// DPO and batched generation on the emulator's GPUs.
#include "tests/cuda/emulated.h"

namespace titanite::test {

TEST_CASE("gpu dpo: takes TRL's steps with images, with a split vocabulary") {
    ReferenceCase("dpo-vl").check_first_steps(2, 2, on_gpu + words_of("--tp 2 --no-check"), emulated());
}

TEST_CASE("slow gpu dpo: whole runs, also in bf16 and offloaded" * doctest::skip()) {
    for (const char* name : {"dpo", "dpo-vl"}) ReferenceCase(name).check_training(1, on_gpu, emulated());
    ReferenceCase("dpo-vl").check_training(2, on_gpu + words_of("--cp 2 --offload all"), emulated());
}

TEST_CASE("gpu generate: slots that fill and empty give the CPU's answers, with attention and a delta net") {
    const Scratch scratch;
    const fs::path data =
        scratch.write("data.jsonl", "{\"prompt\": \"a b c d\"}\n{\"prompt\": \"b\"}\n{\"prompt\": \"c d\"}\n");
    const Words words = Words{"generate", "--model", fixture("qwen35-vl/model"), "--data", data} +
                        words_of("--raw --batch-size 2 --max-tokens 7 --dtype fp32");
    CHECK(succeed(words + on_gpu, 1, emulated()).out == succeed(words).out);
}

}  // namespace titanite::test
