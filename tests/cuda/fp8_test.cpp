// --fp8 on the emulator.
#include "kernels/cuda/gpu.h"
#include "tests/cuda/emulated.h"
#include "tests/support/fp8_checks.h"

namespace titanite::test {

TEST_CASE("gpu fp8: a linear layer rounds as torchao does, and the fused MLP gives the bits of the plain one") {
    Gpu gpu(0, {});
    gpu.take_memory(16 << 20);
    check_fp8_against_torchao(gpu);
    check_fused_fp8_mlp(gpu);
}

TEST_CASE("gpu fp8: the CPU rounds every bf16 number as NVIDIA's conversion does") {
    Gpu gpu(0, {});
    gpu.take_memory(16 << 20);
    const auto cpu = Device::cpu(16 << 20, 2);
    for (const Fp8Format format : {Fp8Format::e4m3, Fp8Format::e5m2}) {
        std::vector<Bf16> numbers(1 << 16);
        for (size_t bits = 0; bits < numbers.size(); bits++) {
            const auto number = static_cast<Bf16>(bits);
            if (std::abs(widen(number)) <= largest_of(format)) numbers[bits] = number;  // so the scale is 1
        }
        const auto bytes_on = [&](Device& device) {
            return device.download<uint8_t>(fp8::cast(device, device.upload(numbers, 256, 256), {true}, format).values);
        };
        CHECK((bytes_on(gpu) == bytes_on(*cpu)));
    }
}

TEST_CASE("gpu fp8: training starts within 3% of fp32's losses, alone, under --tp and with LoRA") {
    const std::string start = "--device cuda --steps 2 ";
    check_fp8_losses("qwen3", 1, start, emulated({"TITANITE_SIMT_ARCH=89"}));
    check_fp8_losses("llama", 2, start + "--no-check --tp 2", emulated());
    check_fp8_losses("tuned/lora-q-v", 1, start + "--no-check", emulated());
}

TEST_CASE("slow: FP8 on the emulator: the reference cases' losses stay within 3% of fp32's" * doctest::skip()) {
    for (const std::string& name : case_names) check_fp8_losses(name, 1, "--device cuda", emulated());
    check_fp8_losses("tuned/lora", 2, "--device cuda --tp 2", emulated());
}

TEST_CASE("gpu fp8: a GPU without it is refused, and a broken kernel stops the run before it starts") {
    const Scratch scratch;
    const Words train = ReferenceCase("llama").train_words(scratch / "run") + on_gpu + words_of("--dtype bf16 --fp8");
    const Words ampere = emulated({"TITANITE_SIMT_ARCH=86"});
    check_refused(train, {"--fp8 needs", "sm_89", "is sm_86"}, 1, ampere);
    check_mentions(succeed(words_of("check --device cuda --kernel fp8* zero"), 1, ampere).errors, {"has no FP8"});
    check_mentions(attempt(train, 1, emulated({"TITANITE_SIMT_BREAK=fp8_amax_kernel"})).errors, {"fp8_cast is wrong"});
    CHECK(!fs::exists(scratch / "run"));
}

}  // namespace titanite::test
