// NF4's values are bitsandbytes', however the ranks share out the matrices.
#include "model/io/quantize.h"

#include "core/checksum.h"
#include "kernels/nf4.h"
#include "model/io/weights.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

// Of all that the ranks' shards hold, put back together as peers/nf4.py does.
std::string nf4_checksum(const std::string& name, const Layout& layout) {
    const HfWeights hf_weights(fixture(name + "/model"));
    ModelSpec spec{.config = ModelConfig::load(hf_weights.folder(), false), .trained = false};
    spec.expert_layout = hf_weights.expert_layout(spec.config);
    spec.tuning.frozen.fill(true);
    spec.tuning.quantize = Quantize::nf4;
    const auto cpu = Device::cpu(1 << 24, 1);
    std::map<std::string, std::vector<float>> tensors;
    for (int rank = 0; rank < layout.ranks(); rank++) {
        const auto nowhere = Device::null();
        Mesh mesh(*nowhere, layout, rank);
        Model model(spec, mesh);
        for (ParamBuffer& buffer : model.parameters().buffers()) {
            if (!buffer.kind().quantized) continue;
            const auto read = [&](const Chunk& chunk, std::span<float> values) {
                FirstWeights{&hf_weights}.fill(chunk, spec.config, values);
            };
            const Tensor shard =
                cpu->upload(quantize_shard(buffer, read), buffer.own().weights.rows(), buffer.own().weights.columns());
            const Tensor scales = shard.slice_columns(nf4_words, shard.columns() - nf4_words).as(DType::fp32);
            for_each_chunk(buffer, [&](const Chunk& chunk) {
                const Tensor values = cpu->empty(DType::fp32, 1, chunk.extent.count);
                cpu->run(Dequantize{values, shard.slice_columns(0, nf4_words), scales,
                                    chunk.in_buffer - buffer.shard().first, 0});
                std::vector<float>& whole = tensors[whole_tensor_of(chunk.slice.name)];
                chunk.for_each_run([&](int64_t first, Extent part) {
                    first += row_in_stack(chunk.slice) * chunk.slice.whole_columns();
                    whole.resize(std::max(std::ssize(whole), first + part.count));
                    std::copy_n(values.data<float>() + part.first, part.count, &whole[first]);
                });
            });
        }
    }
    Checksum sum;
    for (const auto& entry : tensors) sum.add(entry.second.data(), 4 * std::ssize(entry.second));
    return sum.text();
}

}  // namespace

TEST_CASE("nf4: the values are bitsandbytes', bit for bit, in any layout") {
    const Json expected = read_json(fixture("nf4.json"))["crc32"];
    const std::vector<std::pair<std::string, Layout>> trials{{"llama", {}},
                                                             {"llama", {.fsdp = 3, .tp = 4}},
                                                             {"qwen3-moe", {}},
                                                             {"qwen3-moe", {.fsdp = 2, .tp = 3, .ep = 2}},
                                                             {"vl-moe", {.fsdp = 7}},
                                                             {"vl-moe", {.tp = 8, .ep = 4}},
                                                             {"qwen35-moe", {.fsdp = 3, .tp = 2}},
                                                             {"vl-odd", {}},
                                                             {"vl-odd", {.fsdp = 5, .tp = 2, .ep = 5}},
                                                             {"vl-odd", {.tp = 3, .pipeline = {2}}}};
    for (const auto& trial : trials)
        CHECK_MESSAGE(nf4_checksum(trial.first, trial.second) == expected[trial.first].get<std::string>(), trial.first,
                      " on ", trial.second.ranks());
}

TEST_CASE("nf4: a block of zeros stays zeros, and the largest weight is kept exactly") {
    std::array<uint8_t, 3> codes{};
    CHECK(quantize_nf4(codes, std::array{0.0F, 0.0F, 0.0F}) == 0);
    CHECK(codes == std::array<uint8_t, 3>{7, 7, 7});
    CHECK(quantize_nf4(codes, std::array{-3.0F, 0.25F, 2.9F}) == 3);
    CHECK(codes == std::array<uint8_t, 3>{0, 8, 15});
}

}  // namespace titanite::test
