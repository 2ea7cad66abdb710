// `check` and `microbench` on the CPU, and the comparison that they share.
#include <omp.h>

#include <cstring>
#include <set>

#include "commands/bench/kernel_cases.h"
#include "kernels/bench/compare.h"
#include "kernels/bench/sizes.h"
#include "kernels/elementwise.h"
#include "model/step.h"
#include "parallel/optim/optimizer.h"
#include "tests/support/observer.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

using Names = std::set<std::string>;

Names kernels_of(const std::vector<bench::Case>& cases) {
    Names names;
    for (const bench::Case& one : cases) names.insert(one.kernel);
    return names;
}

Names all_kernels() {
    bench::Cases cases;
    bench::add_awkward_cases(cases, {std::nullopt});
    return kernels_of(cases.list);
}

// Compares an addition in bf16, after which `damage` may change the tensors under test.
std::string problem_after(const std::function<void(const Add&)>& damage) {
    const auto make = [&](bench::Operands& in) {
        const bench::Form flat{.contiguous = true};
        const Add op{in.output(4, 16, flat), in.input(4, 16, flat), in.input(4, 16, flat)};
        bench::Call call(op);
        call.run = [op, &damage](Device& device) {
            device.run(op);
            if (!device.is_null() && op.out.dtype() == DType::bf16) damage(op);
        };
        return call;
    };
    const auto device = Device::cpu(1 << 20, omp_get_max_threads());
    const bench::Case chosen{"add", "4 x 16", make, {.layouts = {bench::Layout::padded}}};
    return bench::Comparer(*device).compare(chosen, DType::bf16, true).problem;
}

}  // namespace

TEST_CASE("check: the comparison sees each way in which a kernel can be wrong") {
    const auto bits = [](const Tensor& tensor) { return reinterpret_cast<uint16_t*>(tensor.address()); };
    const auto truncate = [&](const Add& op) {
        for (int i = 0; i < 64; i++)
            bits(op.out)[i] = std::bit_cast<uint32_t>(widen(op.a.data<Bf16>()[i]) + widen(op.b.data<Bf16>()[i])) >> 16;
    };
    CHECK(problem_after([](const Add&) {}).empty());
    check_mentions(problem_after(truncate), {"tensor 0 (4 x 16) is", "bf16, padded"});
    check_mentions(problem_after([&](const Add& op) { bits(op.out)[17] += 2; }), {"at (1, 1)"});
    check_mentions(problem_after([&](const Add& op) { bits(op.out)[63] = 0x7fc0; }), {"is nan at (3, 15)"});
    check_mentions(problem_after([&](const Add& op) { bits(op.out)[-1] = 0; }), {"tensor 0", "overrun"});
    check_mentions(problem_after([&](const Add& op) { bits(op.out)[64] = bits(op.a)[64]; }), {"tensor 0", "overrun"});
    check_mentions(problem_after([&](const Add& op) { bits(op.b)[5] ^= 1; }), {"tensor 2", "was changed"});
    check_mentions(problem_after([](const Add&) { throw RunError("no luck"); }), {"no luck"});
    int runs = 0;
    check_mentions(problem_after([&](const Add& op) { bits(op.out)[0] ^= runs++; }), {"a second run"});
}

TEST_CASE("check: every operation of a training step has a case, in the full check and in the quick one") {
    Names run_by_any;
    for (const std::string& name : case_names) {
        INFO(name);
        const fs::path folder = ReferenceCase(name).folder / "model";
        ModelSpec spec{.config = ModelConfig::load(folder, true), .dtype = DType::bf16, .balance_weight = 1};
        SampleShape sample{40, 20};
        if (spec.config.vision) {
            spec.images = ImageProcessor::load(folder, {});
            sample.images = {{{2 * spec.config.vision->merge, spec.config.vision->merge}}};
        }
        const auto device = Device::null(Backend::cuda);
        Names run;
        Observer observer(*device, [&](const OpInfo& info) { run.insert(info.name); });
        for (const int tp : {1, static_cast<int>(spec.config.decoder.heads)}) {
            for (const auto& [dtype, fp8] :
                 {std::pair{DType::fp32, false}, {DType::bf16, false}, {DType::bf16, true}}) {
                spec.dtype = dtype;
                spec.tuning.fp8 = fp8;
                spec.loss.kind = fp8 ? LossKind::dpo : LossKind::sft;
                using enum OptimizerKind;
                spec.tuning.optimizer = fp8 ? adagrad : dtype == DType::bf16 ? muon : adamw;
                const bool quantizes = tp > 1 && dtype == DType::fp32;
                spec.tuning.frozen[static_cast<int>(ModelPart::decoder)] = quantizes;
                spec.tuning.quantize = quantizes ? Quantize::nf4 : Quantize::none;
                const std::string layer = spec.config.decoder_prefix() + ".layers.0.";
                spec.tuning.usual = {2, 4};
                spec.tuning.adapted =
                    quantizes ? Names{layer + "self_attn.o_proj", layer + "linear_attn.out_proj"} : Names{};
                Mesh mesh(*device, {.fsdp = 2, .tp = tp}, 0);
                Model model(spec, mesh);
                Optimizer optimizer(model.parameters(), {spec.tuning.optimizer});
                train_on_batch(model, optimizer, plan_batch({sample, sample}, 2, 64), {}, 1, 0);
            }
        }

        for (const char* transfer :
             {"all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv", "download"})
            run.erase(transfer);
        CHECK(run == kernels_of(cases_of_model(
                         spec.config, {.tokens = 8, .longest = 8, .fp8_too = true, .muon_too = true}, {std::nullopt})));
        run_by_any.merge(run);
    }
    for (const char* name : {"dlrm", "dlrm-cross"}) {
        ModelSpec spec{.config = ModelConfig::load(fixture(name) / "model", true), .dtype = DType::bf16};
        spec.config.recommender->tables[0].sharding = Sharding::replicate;
        const auto device = Device::null();
        Names run;
        Observer observer(*device, [&](const OpInfo& info) { run.insert(info.name); });
        Mesh mesh(*device, {.fsdp = 2, .with_tables = true}, 0);
        Model model(spec, mesh);
        Optimizer optimizer(model.parameters(), {OptimizerKind::adagrad});
        train_on_batch(model, optimizer, plan_batch({{9, 1}, {9, 1}}, 2, 64), {}, 1, 0);
        for (const char* transfer : {"all_gather", "reduce_scatter", "all_reduce", "all_to_all", "download"})
            run.erase(transfer);
        CHECK(std::ranges::includes(kernels_of(cases_of_model(spec.config, {.tokens = 8}, {})), run));
        run_by_any.merge(run);
    }
    CHECK(run_by_any == all_kernels());
}

TEST_CASE("check: passes on the CPU, and says what it compared") {
    const Outcome outcome = succeed({"check", "--json", "--threads", "2"}, 1, {"OMP_WAIT_POLICY=passive"});
    check_mentions(outcome.errors, {"these same kernels in fp32", "cases passed"});
    Names reported;
    for (const Json& line : outcome.json_lines()) {
        CHECK(line["status"] == "ok");
        CHECK(line["skipped"] == 0);
        reported.insert(line["kernel"].get<std::string>());
    }
    Names expected = all_kernels();
    expected.insert({"all_gather", "reduce_scatter", "all_reduce"});
    CHECK(reported == expected);
}

TEST_CASE("check: several ranks try the collectives, and report once") {
    const Outcome outcome = succeed({"check", "--kernel", "rope_t*", "--dtype", "fp32", "--threads", "1"}, 2);
    CHECK(std::count(outcome.out.begin(), outcome.out.end(), '\n') == 6);
    check_mentions(outcome.out, {"rope_table", "fp32 0.00  ok", "all_gather", "reduce_scatter", "all_reduce",
                                 "all_to_all", "send_recv"});
}

TEST_CASE("check: what does not fit is skipped aloud, and unknown names are refused") {
    const Outcome outcome = succeed({"check", "--kernel", "cross_entropy", "--max-memory", "0.001", "--json"});
    CHECK(outcome.json_lines().at(0)["skipped"] > 0);
    check_mentions(outcome.errors, {"skipping cross_entropy (5 x 151936", "it needs"});
    check_refused({"check", "--kernel", "softmax"}, {"--kernel softmax", "swiglu_backward"});
    check_refused({"microbench", "--model", "tiny-text", "--kernel", "gelu"}, {"--kernel gelu", "swiglu"});
    check_refused({"microbench", "--model", "tiny-vl"}, {"one device"}, 2);
}

TEST_CASE("microbench: a toy run times every kernel, and its figures agree with each other") {
    std::vector<Json> lines;
    for (const std::string& model : Words{"tiny-qwen3.5", "tiny-dlrm", fixture("dlrm-cross/model")}) {
        const Words toy =
            words_of("microbench --micro-tokens 8 --dtype bf16 --threads 1 --max-memory 0.004 --json --model");
        std::ranges::copy(succeed(toy + Words{model}).json_lines(), std::back_inserter(lines));
    }
    Json peaks = lines.at(0);
    CHECK(peaks["device"] == "cpu");
    Names timed;
    for (const Json& line : lines) {
        if (!line.contains("kernel")) {
            peaks = line;
            continue;
        }
        INFO(line.dump());
        REQUIRE(line["status"] == "ok");
        const std::string kernel = line["kernel"];
        timed.insert(kernel);
        const bool is_matmul = kernel.ends_with("matmul") || kernel.starts_with("attention") ||
                               kernel.starts_with("delta_rule") || kernel == "expert_gate_up";
        const std::string unit = is_matmul ? "tflop_per_s" : "gb_per_s";
        const double work = is_matmul ? line["flops"].get<double>() / 1e12 : line["bytes"].get<double>() / 1e9;
        CHECK(work > 0);
        CHECK(line[unit].get<double>() * line["seconds"].get<double>() / work == doctest::Approx(1));
        CHECK(line["share_of_peak"].get<double>() * peaks["peak_" + unit].get<double>() / line[unit].get<double>() ==
              doctest::Approx(1));
        if (line["part"] == "decoder out" && is_matmul) CHECK(line["flops"] == 2 * 8 * 128 * 64);
        if (kernel == "gather_rows") CHECK(line["bytes"] == 2 * 8 * 64 * 2 + 8 * 4);  // not the whole table
    }
    CHECK(timed == all_kernels());
}

}  // namespace titanite::test
