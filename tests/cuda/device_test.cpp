// Finding a GPU, or saying why not; its memory; and its figures.
#include <cstdlib>
#include <numeric>

#include "commands/train/report/run_log.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/peaks.h"
#include "tests/cuda/emulated.h"

namespace titanite::test {
namespace {

// One token from a small model, which is the least work that opens a device.
Words one_token(const Words& flags) {
    return Words{"generate", "--model", fixture("qwen3-moe/model"), "--prompt", "a", "--max-new-tokens", "1"} + flags;
}

}  // namespace

TEST_CASE("gpu: without one, auto takes the CPU and fp32, and says why") {
    std::vector<std::pair<Words, std::string>> causes{
        {{"CUDA_VISIBLE_DEVICES="}, "CUDA_VISIBLE_DEVICES"},
        {{"CUDA_VISIBLE_DEVICES=-1", "TITANITE_SIMT_DRIVER=old"}, "CUDA_VISIBLE_DEVICES"}};
    if (!fs::exists("/dev/nvidia0")) {  // the emulator does not hide a real one
        causes.push_back({{"TITANITE_SIMT_DRIVER=none"}, "no NVIDIA driver"});
        causes.push_back({{"TITANITE_SIMT_DRIVER=stub"}, "no NVIDIA driver"});
        causes.push_back({{"TITANITE_SIMT_GPUS=0"}, "finds no GPU"});
    }
    for (const auto& cause : causes) {
        check_refused(one_token(on_gpu), {"--device cuda", cause.second}, 1, emulated(cause.first));
        check_mentions(succeed(one_token({}), 1, emulated(cause.first)).errors,
                       {"device: cpu (", cause.second, "fp32"});
    }
    check_mentions(succeed(one_token({}), 1, emulated()).errors, {"test instrument", "device: cuda (found ", "bf16"});
}

TEST_CASE("gpu: one that cannot be used stops the run, unless the CPU is asked for") {
    const std::map<std::string, std::string> causes{{"TITANITE_SIMT_DRIVER=old", "too old"},
                                                    {"TITANITE_SIMT_ARCH=75", "needs sm_80"},
                                                    {"TITANITE_SIMT_MEMORY=1M", "out of GPU memory"},
                                                    {"CUDA_VISIBLE_DEVICES=99", "CUDA_VISIBLE_DEVICES"}};
    for (const auto& cause : causes) {
        check_refused(one_token({}), {"--device cpu", cause.second}, 1, emulated({cause.first}));
        check_mentions(succeed(one_token({"--device", "cpu"}), 1, emulated({cause.first})).errors, {"cpu, fp32"});
    }
}

TEST_CASE("gpu: a run records its device's type, and keeps it when it resumes on another") {
    const Scratch scratch;
    const ReferenceCase reference("qwen3-moe");
    const fs::path config = scratch.write("auto.toml", "dtype = 'auto'\nbatch-size = 1\nmax-tokens = 30\n");
    const auto check_kept = [&](const std::string& dtype, const std::string& first, const std::string& second) {
        const Words train{"train",         "--model", reference.folder / "model",
                          "--config",      config,    "--out",
                          scratch / dtype, "--data",  scratch.write("a.jsonl", R"({"text": "some words"})"),
                          "--save-every",  "1",       "--resume",
                          "--no-check"};
        for (const Words& part :
             {Words{"--device", first, "--steps", "1"}, Words{"--device", second, "--steps", "2"}}) {
            check_mentions(succeed(train + part, 1, emulated()).errors, {"arithmetic in " + dtype});
            check_mentions(read_file(scratch / dtype / "config.toml"), {"\ndtype = \"" + dtype});
        }
    };
    check_kept("bf16", "auto", "cpu");
    check_kept("fp32", "cpu", "auto");
}

TEST_CASE("gpu: a GPU that the driver sees and the run cannot use is not passed over quietly") {
    const Scratch scratch;
    const fs::path source = scratch.write(
        "driver.c", "int cuInit(unsigned flags) { return 0; }\nint cuDeviceGetCount(int* n) { *n = 1; return 0; }\n");
    const std::string compile =
        fmt::format("g++ -x c -shared -fPIC '{}' -o '{}'", source.string(), (scratch / "libcuda.so.1").string());
    REQUIRE(std::system(compile.c_str()) == 0);
    const Words host = emulated({"TITANITE_SIMT_DRIVER=none", "LD_LIBRARY_PATH=" + source.parent_path().string()});
    check_refused(one_token({}), {"cannot use the GPU", "--device cpu"}, 1, host);
}

TEST_CASE("gpu: flags that cannot be met are refused") {
    check_refused(one_token({"--attention", "cudnn", "--dtype", "fp32"}), {"--dtype bf16"}, 1, emulated());
    check_refused(one_token({"--device", "cpu", "--transport", "nccl"}), {"--transport nccl", "GPU"}, 1, emulated());

    const Scratch scratch;
    const fs::path wide = scratch.copy(fixture("qwen3/model"), "wide");
    patch_json(wide / "config.json", R"({"head_dim": 512})");
    const Words words = one_token({"--model", wide, "--init", "scratch"});
    check_refused(words + on_gpu, {"512", "up to 256"}, 1, emulated());
    check_refused(words, {"--device cpu", "up to 256"}, 1, emulated());

    const fs::path hybrid = scratch.copy(fixture("qwen35-text/model"), "hybrid");
    patch_json(hybrid / "config.json", R"({"linear_key_head_dim": 192})");
    check_refused(one_token({"--model", hybrid, "--init", "scratch"}) + on_gpu, {"192", "up to 128"}, 1, emulated());
}

TEST_CASE("gpu: ranks that share one go through the host") {
    const Words one_gpu = emulated({"TITANITE_SIMT_GPUS=1"});
    check_mentions(succeed(one_token({}), 2, one_gpu).errors, {"more ranks than GPUs"});
    check_refused(one_token({"--transport", "nccl"}), {"a GPU for each rank", "--transport mpi"}, 2, one_gpu);
    CHECK(succeed(one_token({}), 2, emulated()).errors.find("more ranks") == std::string::npos);
}

TEST_CASE("gpu: too little memory is refused with the size needed") {
    const Scratch scratch;
    succeed({"new", "--model", "llama-3.2-1b", "--out", scratch / "model"});
    const Words train{"train",         "--model", scratch / "model",
                      "--init",        "scratch", "--out",
                      scratch / "run", "--data",  scratch.write("a.jsonl", R"({"text": "some words"})")};
    // 16 bytes for each of 1.24 billion parameters.
    check_refused(train + words_of("--dtype fp32 --max-host-memory 100"), {"It would fit", "--offload all"}, 1,
                  emulated({"TITANITE_SIMT_MEMORY=5G"}));
    check_refused(train + words_of("--dtype fp32 --max-host-memory 1"),
                  {"needs at least 18.", "GiB", "It would fit", "--fsdp"}, 1, emulated({"TITANITE_SIMT_MEMORY=5G"}));
    const Outcome tiny = attempt(one_token(on_gpu), 1, emulated({"TITANITE_SIMT_MEMORY=1M"}));
    CHECK(tiny.status != 0);
    check_mentions(tiny.errors, {"out of GPU memory", "64.0 MiB"});
    check_mentions(succeed(one_token({"--max-memory", "100"}), 1, emulated()).errors, {"--max-memory is lowered"});
}

TEST_CASE("gpu: uploads survive going round the ring of pinned memory") {
    Gpu gpu(0, {});
    gpu.take_memory(256 << 20);
    std::vector<int32_t> values((10 << 20) + 1);
    std::vector<Tensor> tensors;
    for (int start = 0; start < 4; start++) {
        std::iota(values.begin(), values.end(), start);
        tensors.push_back(gpu.upload(values, std::ssize(values)));
    }
    for (int start = 0; start < 4; start++) {
        std::iota(values.begin(), values.end(), start);
        CHECK((gpu.download<int32_t>(tensors[start]) == values));
    }
}

TEST_CASE("gpu: MFU is the matmuls' share of a known peak") {
    CHECK(cuda::bf16_peak_of("NVIDIA H100 80GB HBM3") == 989e12);
    CHECK(cuda::bf16_peak_of("NVIDIA H100 PCIe") == 756e12);
    CHECK(cuda::bf16_peak_of("NVIDIA A100-SXM4-80GB") == 312e12);
    CHECK(cuda::bf16_peak_of("NVIDIA A100-SXM4-80GB MIG 1g.10gb") == 0);
    CHECK(cuda::bf16_peak_of("NVIDIA H100 NVL") == 835e12);
    CHECK(cuda::bf16_peak_of("NVIDIA GH200 480GB") == 989e12);
    CHECK(cuda::bf16_peak_of("NVIDIA GB200") == 2500e12);
    CHECK(cuda::bf16_peak_of("NVIDIA GeForce RTX 5090") == 209.5e12);
    CHECK(cuda::bf16_peak_of("NVIDIA RTX A1000") == 0);

    const Scratch scratch;
    fs::create_directory(scratch / "run");
    RunLog log(scratch / "run", 0, 9, false, false);
    log.add({.step = 2,
             .figures = {{"loss", 1}},
             .seconds = 2,
             .ranks = {{.flops = 100, .peak_flops = 100}, {.flops = 50, .peak_flops = 100}}},
            {});
    log.add({.step = 3, .figures = {{"loss", 1}}, .seconds = 2, .ranks = {{.flops = 100}}}, {});
    const std::vector<Json> lines = read_lines(scratch / "run/metrics.jsonl");
    CHECK(lines[0]["mfu"] == 0.375);
    CHECK(lines[0]["ranks"][1]["mfu"] == 0.25);
    CHECK(lines[1]["mfu"].is_null());
}

}  // namespace titanite::test
