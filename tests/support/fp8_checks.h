// What --fp8 must do on any device. tests/model/fp8_test.cpp asks it of the CPU, and tests/cuda/fp8_test.cpp of a GPU.
#pragma once

#include <cmath>

#include "core/random.h"
#include "model/layers/fp8/mlp.h"
#include "model/micro_batch.h"
#include "tests/support/reference_case.h"

namespace titanite::test {

// One rank, with a place for layers that are no part of a model.
class Fp8Bench final : public Block {
public:
    explicit Fp8Bench(Device& on) : Block("model.layers.0", {}), device(on) {}

    Tensor forward(const Pass& /*pass*/, std::any& /*saved*/, const Inputs& /*inputs*/) const override { return {}; }
    Inputs backward(const Pass& /*pass*/, const std::any& /*saved*/, Tensor /*dy*/) const override { return {}; }

    // Once the layers are declared. Each matrix gets values(its size).
    void load(const std::function<std::vector<float>(int64_t)>& values) {
        buffers()[0]->use_here();
        parameters.allocate();
        for (const Param& param : buffers()[0]->params()) buffers()[0]->write(param.offset, values(param.size()));
        buffers()[0]->start_gather();
        buffers()[0]->finish_gather();
    }

    Tensor upload(const std::vector<float>& values, int64_t rows) const {
        std::vector<Bf16> narrowed(values.size());
        std::ranges::transform(values, narrowed.begin(), narrow<Bf16>);
        return device.upload(narrowed, rows, std::ssize(values) / rows);
    }

    std::vector<float> download(const Tensor& tensor) const {
        const Tensor wide = device.empty(DType::fp32, tensor.rows(), tensor.columns());
        device.run(Copy{wide, tensor});
        return device.download<float>(wide);
    }

    std::vector<float> gradient(int param) const { return download(buffers()[0]->params()[param].gradient()); }

    Device& device;
    Mesh mesh{device, {}, 0};
    Parameters parameters{mesh, DType::bf16, true};
    Tuning tuning{.fp8 = true};
    Scope scope{{parameters, tuning, Tower::decoder, mesh.tp(), 1}, *this};
    MicroBatch batch;
    Interleaving interleaving{device};
    Pass pass{device, DType::bf16, true, Recompute::none, batch, interleaving};
};

// Both forms have the expected bytes, and zeros round them.
inline void check_fp8_bytes(Device& device, const Fp8Matrix& actual, const std::vector<float>& expected) {
    std::vector<uint8_t> values(actual.values.size()), transposed(values.size());
    for (int64_t i = 0; i < std::ssize(expected); i++) {
        const int64_t row = i / actual.columns, column = i % actual.columns;
        values[row * actual.values.columns() + column] = transposed[column * actual.values.rows() + row] =
            static_cast<uint8_t>(expected[i]);
    }
    CHECK((device.download<uint8_t>(actual.values) == values));
    CHECK((device.download<uint8_t>(actual.transposed) == transposed));
}

// torchao scales before it sums, and the tensor cores after. That may tip a rare result to the next bf16 number.
inline void check_same_bf16(const std::vector<float>& actual, const std::vector<float>& expected) {
    REQUIRE(actual.size() == expected.size());
    size_t tipped = 0, wrong = 0;
    for (size_t i = 0; i < actual.size(); i++) {
        const float rounded = widen(narrow<Bf16>(actual[i]));
        tipped += rounded != expected[i] ? 1 : 0;
        wrong += std::abs(rounded - expected[i]) <= 0x1p-7 * std::abs(expected[i]) ? 0 : 1;
    }
    CHECK(wrong == 0);
    CHECK(tipped <= actual.size() / 200);
}

inline void check_fp8_against_torchao(Device& device) {
    const WeightMap torchao = read_weights(fixture("fp8.safetensors"));
    for (const std::string sizes : {"whole.", "odd."}) {
        INFO(sizes);
        const auto expected = [&](const std::string& name) { return torchao.at(sizes + name).values; };
        Fp8Bench bench(device);
        const auto given = [&](const std::string& name) {
            return bench.upload(expected(name), torchao.at(sizes + name).shape[0]);
        };
        for (const std::string name : {"x", "w", "dy"}) {
            const Fp8Matrix rounded =
                fp8::cast(device, given(name), {true, true}, name == "dy" ? Fp8Format::e5m2 : Fp8Format::e4m3);
            check_fp8_bytes(device, rounded, expected(name + ".bytes"));
            CHECK(device.download<float>(rounded.scale) == expected(name + ".scale"));
        }

        const Linear linear(bench.scope, {bench.scope.weight(torchao.at(sizes + "w").shape)}, SplitBy::nothing);
        bench.load([&](int64_t) { return expected("w"); });
        check_same_bf16(bench.download(linear.forward(bench.pass, given("x"))), expected("y"));
        check_same_bf16(bench.download(linear.backward(bench.pass, given("x"), given("dy"))), expected("dx"));
        std::vector<float> dw = bench.gradient(0);
        check_same_bf16(dw, expected("dw"));
        linear.backward(bench.pass, given("x"), given("dy"));  // which adds to the gradient
        dw = bench.gradient(0);
        for (float& value : dw) value /= 2;
        check_same_bf16(dw, expected("dw"));
    }
}

// y, dx and the two gradients.
template <class Mlp>
std::vector<std::vector<float>> fp8_mlp_results(Device& device, Recompute recompute) {
    constexpr int64_t tokens = 19, width = 20, inner = 72;
    const auto noise = [](int64_t count) {
        std::vector<float> values(count);
        for (int64_t i = 0; i < count; i++) values[i] = Random(count, "fp8").normal(i) / 2;
        return values;
    };
    Fp8Bench bench(device);
    bench.pass.recompute = recompute;
    const Mlp mlp(bench.scope / "mlp", width, inner);
    bench.load(noise);
    const Split tp{&bench.mesh.tp(), Cuts::even(tokens, 1)};
    const Tensor x = bench.upload(noise(tokens * width), tokens);
    std::any saved;
    const Tensor y = mlp.forward(bench.pass, tp, saved, x);
    const Tensor dx = mlp.backward(bench.pass, tp, saved, x, y);
    return {bench.download(y), bench.download(dx), bench.gradient(0), bench.gradient(1)};
}

inline void check_fused_fp8_mlp(Device& device) {
    const auto unfused = fp8_mlp_results<SwigluMlp>(device, Recompute::none);
    for (const Recompute recompute : {Recompute::none, Recompute::selective})
        CHECK((fp8_mlp_results<Fp8SwigluMlp>(device, recompute) == unfused));
}

// Each step's loss is within 3% of transformers' in fp32. Returns the losses.
inline std::vector<double> check_fp8_losses(const std::string& name, int ranks, const std::string& flags,
                                            const Words& environment = {}) {
    INFO(name, " on ", ranks, " ranks with ", flags);
    const ReferenceCase reference(name);
    const Scratch scratch;
    succeed(reference.train_words(scratch / "run") + words_of("--dtype bf16 --fp8 --threads 1 " + flags), ranks,
            environment);
    reference.check_fp8_run(scratch / "run");
    std::vector<double> losses;
    for (const Json& step : read_lines(scratch / "run/metrics.jsonl")) losses.push_back(step["loss"]);
    return losses;
}

}  // namespace titanite::test
