// Muon and Adagrad on the emulator's GPUs.
#include "tests/cuda/emulated.h"

namespace titanite::test {

TEST_CASE("gpu optimizers: Muon and Adagrad take PyTorch's steps") {
    ReferenceCase("tuned/adagrad").check_first_steps(2, 1, on_gpu + Words{"--no-check"}, emulated());
    ReferenceCase("tuned/muon-lora").check_first_steps(2, 4, on_gpu + words_of("--dp 2 --tp 2 --no-check"), emulated());
}

TEST_CASE("gpu optimizers: offloading changes no bit of Muon's result") {
    const Scratch scratch;
    const auto weights = [&](const std::string& mode) {
        succeed(ReferenceCase("tuned/muon-qwen35").train_words(scratch / mode) + on_gpu +
                    words_of("--dtype bf16 --steps 2 --batch-size 2 --no-check --deterministic --offload " + mode),
                2, emulated());
        return read_weights(scratch / mode / "model");
    };
    CHECK((weights("all") == weights("none")));
}

TEST_CASE("slow: Muon's whole cases on GPUs" * doctest::skip()) {
    ReferenceCase("muon").check_training(1, on_gpu, emulated());
    ReferenceCase("muon").check_training(2, on_gpu + words_of("--dtype bf16 --offload optimizer"), emulated());
    ReferenceCase("tuned/muon-qwen35").check_training(4, on_gpu + words_of("--tp 2 --ep 2"), emulated());
}

}  // namespace titanite::test
